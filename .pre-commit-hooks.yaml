- id: fastci
  name: FastCI (affected tests)
  description: Runs the tests that the commit can break.
  entry: fastci-affected-tests
  language: python
  stages: [pre-commit, manual]
  minimum_pre_commit_version: "3.2.0"
  # pre-commit passes no deleted files, so the hook asks git.
  pass_filenames: false
  always_run: true
  # Its one line says what ran, or that there is no evidence yet.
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
