- id: fastci
  name: FastCI (affected tests)
  description: Runs the riskiest tests that the commit can break, within a budget.
  entry: fastci-affected-tests
  language: python
  stages: [pre-commit, manual]
  minimum_pre_commit_version: "3.2.0"
  # pre-commit passes no deleted files, so the hook asks git.
  pass_filenames: false
  always_run: true
  # It says what ran, or that there is no evidence yet.
  verbose: true

- id: fastci-push
  name: FastCI (full plan)
  description: Runs all the tests that the push can break.
  entry: fastci-before-push
  language: python
  stages: [pre-push]
  minimum_pre_commit_version: "3.2.0"
  pass_filenames: false
  always_run: true
  verbose: true

- id: fastci-collectives
  name: FastCI (collectives)
  description: Finds collectives that only some ranks reach, and work that nothing waits for.
  entry: fastci-check-collectives
  language: python
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
  types: [python]
  # One process reads each imported file only once.
  require_serial: true

- id: fastci-settings
  name: FastCI (settings and topologies)
  description: Checks [tool.fastci] and topology files.
  entry: fastci-check-settings
  language: python
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
  files: (^|/)(pyproject\.toml|([^/]*[._-])?topology\.(json|toml|xml|txt))$
  require_serial: true
