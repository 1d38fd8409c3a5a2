# The hooks of this very checkout, from the environment that scripts/test makes. First:
#   fastci record --cluster off -- tests/forestcoll tests/c4 tests/formats
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
repos:
  - repo: local
    hooks:
      - id: fastci
        name: FastCI (affected tests)
        entry: .venv/bin/fastci-affected-tests
        language: system
        pass_filenames: false
        always_run: true
        verbose: true
      - id: fastci-push
        name: FastCI (full plan)
        entry: .venv/bin/fastci-before-push
        language: system
        stages: [pre-push]
        pass_filenames: false
        always_run: true
        verbose: true
      - id: fastci-collectives
        name: FastCI (collectives)
        entry: .venv/bin/fastci-check-collectives
        language: system
        types: [python]
        exclude: ^tests/ # their jobs hang on purpose
        require_serial: true
      - id: fastci-settings
        name: FastCI (settings and topologies)
        entry: .venv/bin/fastci-check-settings
        language: system
        files: (^|/)(pyproject\.toml|topology\.json|design\.toml)$
