name: FastCI
description: >-
  Runs the tests that a pull request can break, on simulated GPUs where there are no real ones,
  and reports in one comment.
branding:
  icon: zap
  color: yellow

inputs:
  pytest-args:
    description: Arguments for pytest, quoted as in a shell.
    default: ""
  tests:
    description: The ids of the tests that make up the suite, one a line, as `needs-gpu` gives them.
    default: ""
  python:
    description: The project's interpreter. By default, `python` on PATH.
    default: ""
  working-directory:
    description: Where pytest runs.
    default: .
  launcher:
    description: Starts a pytest for each rank, as in `torchrun --nproc-per-node 8`.
    default: ""
  cluster:
    description: "`auto` (the default), `sim` or `off`: whether to simulate GPUs."
    default: ""
  gpus:
    description: How many GPUs to simulate. By default, 8.
    default: ""
  topology:
    description: A preset or a file, to time simulated collectives on.
    default: ""
  budget:
    description: On a pull request, run the riskiest tests that fit (90s, 10m), and defer the others.
    default: ""
  min-patch-coverage:
    description: Fail if less than this percentage of the changed statements ran.
    default: ""
  shadow:
    description: "`true` runs every test, and reports what FastCI would have saved and missed."
    default: "false"
  shard:
    description: "This job's part in a sharded suite: `plan`, a shard such as `2/3`, or `merge`."
    default: ""
  max-shards:
    description: "With `shard: plan`, the most shards to use. By default, 8."
    default: ""
  shard-time:
    description: "With `shard: plan`, about how long each shard should test. By default, 5m."
    default: ""
  name:
    description: Keeps the evidence and the comment of this suite apart from others'.
    default: ""
  reports:
    description: Run no test, and publish these JSON reports as one. A path or pattern on each line.
    default: ""
  needs:
    description: With `reports`, the JSON of the job's `needs`. Each of those that ran must have left a report.
    default: ""
  comment:
    description: "`false` leaves the comment to a later step."
    default: "true"
  token:
    description: Posts the comment. The tests never see it.
    default: ${{ github.token }}
  comment-author:
    description: The login that `token` posts as.
    default: github-actions[bot]

outputs:
  verdict:
    description: "`passed` or `failed`."
    value: ${{ steps.test.outputs.verdict || steps.prepare.outputs.verdict }}
  standing:
    description: The verdict, but `unchecked` or `partly-checked` for a pass that could not check the change.
    value: ${{ steps.test.outputs.standing || steps.prepare.outputs.standing }}
  passed:
    description: How many tests passed.
    value: ${{ steps.test.outputs.passed }}
  failed:
    description: How many tests fail the run.
    value: ${{ steps.test.outputs.failed }}
  deferred:
    description: How many affected tests were left out for the budget.
    value: ${{ steps.test.outputs.deferred }}
  missed:
    description: In shadow mode, how many failures FastCI alone would not have seen.
    value: ${{ steps.test.outputs.missed }}
  shards:
    description: "With `shard: plan`, the shards as a JSON list, for a matrix."
    value: ${{ steps.test.outputs.shards }}
  patch-coverage:
    description: The percentage of the changed statements that ran. Empty if none changed.
    value: ${{ steps.test.outputs.patch_coverage }}
  html:
    description: The path of the HTML report.
    value: ${{ steps.test.outputs.html }}
  junit:
    description: The path of the report as JUnit XML.
    value: ${{ steps.test.outputs.junit }}
  report:
    description: The path of the JSON report. Empty after a recording.
    value: ${{ steps.test.outputs.report || steps.prepare.outputs.report }}
  needs-gpu:
    description: The tests that need a real GPU, one a line, for the input `tests`.
    value: ${{ steps.test.outputs.needs_gpu }}

runs:
  using: composite
  steps:
    # /bin/sh: a container may have no bash, and tests can put programs on PATH.
    - name: Install FastCI
      id: install
      shell: /bin/sh -e {0}
      env:
        FOLDER: ${{ inputs.working-directory }}
        PYTHON: ${{ inputs.python }}
      run: | # zizmor: ignore[github-env] it writes only a hash
        own=$RUNNER_TEMP/fastci-environment
        # Of all that the step with the token runs. That reads no bytecode.
        fingerprint() {
          command -p find -L "$own" "$own"/stdlib/../libpython* \
            \( -name __pycache__ -o -path "$own/stdlib/*-packages" \) -prune -o \
            -type f -printf '%p %i %C@\n' 2>/dev/null | command -p sha256sum
        }
        if [ -n "${FASTCI_INSTALLED:-}" ]; then # so tests may have run in this job
          if [ "$(fingerprint)" = "$FASTCI_INSTALLED" ]; then
            echo "installed=true" >> "$GITHUB_OUTPUT"
            echo "python=$own/bin/python" >> "$GITHUB_OUTPUT"
          else
            echo "::warning title=FastCI::FastCI's environment has changed since this job installed it, so it gets no token and cannot comment. Comment in a job of its own."
          fi
          exit
        fi

        fail() { echo "::error title=FastCI::$1"; exit 2; }
        cd "$FOLDER" || true # a later step fails for it, and the comment is taken off show
        python=$(command -v "${PYTHON:-python3}" || command -v python3 || command -v python) ||
          fail "There is no Python. Install one first, as with actions/setup-python."
        case $python in /*) ;; *) python=$PWD/$python ;; esac
        echo "python=$python" >> "$GITHUB_OUTPUT"
        command -v git > /dev/null || fail "There is no git. Install it before actions/checkout."
        /bin/sh -e "$GITHUB_ACTION_PATH/fastci_action/action/install.sh" "$python" "$own" "$GITHUB_ACTION_PATH"
        echo "FASTCI_INSTALLED=$(fingerprint)" >> "$GITHUB_ENV"
        echo "installed=true" >> "$GITHUB_OUTPUT"

    # The only step with the token. It comes before the tests, and leaves a process that posts later.
    - name: Get ready to comment
      id: poster
      if: >-
        ${{ !cancelled() && steps.install.outputs.python != '' && inputs.comment != 'false'
        && (github.event_name == 'pull_request' || github.event_name == 'workflow_run') }}
      shell: /bin/sh -e {0}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        FASTCI_INPUT_COMMENT_AUTHOR: ${{ inputs.comment-author }}
        FASTCI_INPUT_NAME: ${{ inputs.name }}
        FASTCI_INPUT_MATRIX: ${{ toJSON(matrix) }}
        FASTCI_INPUT_REPORTS: ${{ inputs.reports }}
        FASTCI_INPUT_SHARD: ${{ inputs.shard }}
        INSTALLED: ${{ steps.install.outputs.installed }}
        PYTHON: ${{ steps.install.outputs.python }}
      run: |
        if [ -n "$INSTALLED" ]; then
          "$RUNNER_TEMP/fastci-environment/bin/python" -I -X pycache_prefix=/dev/null -m fastci_action.action.poster
        else
          cd "$GITHUB_ACTION_PATH" && "$PYTHON" -B -E -S -m fastci_action.action.uninstalled
        fi || echo "::warning title=FastCI::The comment cannot be updated. The log says why."

    - name: Prepare
      id: prepare
      shell: /bin/sh -e {0}
      working-directory: ${{ inputs.working-directory }}
      env:
        FASTCI_INPUT_PYTEST_ARGS: ${{ inputs.pytest-args }}
        FASTCI_INPUT_PYTHON: ${{ inputs.python }}
        FASTCI_INPUT_LAUNCHER: ${{ inputs.launcher }}
        FASTCI_INPUT_CLUSTER: ${{ inputs.cluster }}
        FASTCI_INPUT_GPUS: ${{ inputs.gpus }}
        FASTCI_INPUT_TOPOLOGY: ${{ inputs.topology }}
        FASTCI_INPUT_NAME: ${{ inputs.name }}
        FASTCI_INPUT_MATRIX: ${{ toJSON(matrix) }}
        FASTCI_INPUT_REPORTS: ${{ inputs.reports }}
        FASTCI_INPUT_SHARD: ${{ inputs.shard }}
        FASTCI_INPUT_TESTS: ${{ inputs.tests }}
        FASTCI_INPUT_COMMENT: ${{ inputs.comment }}
      run: exec "$RUNNER_TEMP/fastci-environment/bin/python" -I -m fastci_action.action prepare

    - name: Restore the evidence
      if: ${{ steps.prepare.outputs.key != '' }}
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.folder }}/store
        key: ${{ steps.prepare.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.prepare.outputs.restore_keys }}

    - name: Restore the simulated GPUs
      id: devices
      if: ${{ steps.prepare.outputs.devices != '' }}
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.devices }}
        key: ${{ steps.prepare.outputs.devices_key }}

    - name: Download the plan or the shards
      if: ${{ steps.prepare.outputs.download != '' }}
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: ${{ steps.prepare.outputs.download }}
        path: ${{ steps.prepare.outputs.inbox }}
        merge-multiple: true

    - name: Test
      id: test
      shell: /bin/sh -e {0}
      working-directory: ${{ inputs.working-directory }}
      env:
        FASTCI_INPUT_PYTEST_ARGS: ${{ inputs.pytest-args }}
        FASTCI_INPUT_PYTHON: ${{ inputs.python }}
        FASTCI_INPUT_LAUNCHER: ${{ inputs.launcher }}
        FASTCI_INPUT_CLUSTER: ${{ inputs.cluster }}
        FASTCI_INPUT_GPUS: ${{ inputs.gpus }}
        FASTCI_INPUT_TOPOLOGY: ${{ inputs.topology }}
        FASTCI_INPUT_NAME: ${{ inputs.name }}
        FASTCI_INPUT_MATRIX: ${{ toJSON(matrix) }}
        FASTCI_INPUT_REPORTS: ${{ inputs.reports }}
        FASTCI_INPUT_SHARD: ${{ inputs.shard }}
        FASTCI_INPUT_TESTS: ${{ inputs.tests }}
        FASTCI_INPUT_BUDGET: ${{ inputs.budget }}
        FASTCI_INPUT_MIN_PATCH_COVERAGE: ${{ inputs.min-patch-coverage }}
        FASTCI_INPUT_SHADOW: ${{ inputs.shadow }}
        FASTCI_INPUT_MAX_SHARDS: ${{ inputs.max-shards }}
        FASTCI_INPUT_SHARD_TIME: ${{ inputs.shard-time }}
        FASTCI_INPUT_NEEDS: ${{ inputs.needs }}
        FASTCI_INPUT_DEVICES: ${{ steps.prepare.outputs.devices }}
        FASTCI_INPUT_FOLDER: ${{ steps.prepare.outputs.folder }}
      # One stream, so that the lines which stop workflow commands enclose all of the output.
      run: exec "$RUNNER_TEMP/fastci-environment/bin/python" -I -m fastci_action.action test 2>&1

    - name: Let a cancelled recording save
      if: ${{ cancelled() && steps.prepare.outputs.folder != '' }}
      shell: /bin/sh -e {0}
      env:
        FASTCI_INPUT_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: exec "$RUNNER_TEMP/fastci-environment/bin/python" -I -m fastci_action.action stop

    - name: Upload the plan or the shard
      if: ${{ always() && steps.test.outputs.upload != '' }}
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ steps.test.outputs.upload }}
        path: ${{ steps.test.outputs.outbox }}
        overwrite: true # when a job is run again
        retention-days: 7

    # Only from the default branch: a pull request's entry would hide that one from its next run.
    - name: Save the evidence
      if: ${{ always() && steps.test.outputs.recorded != '' }}
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.test.outputs.store }}
        key: ${{ steps.test.outputs.recorded }}

    - name: Save the simulated GPUs
      if: ${{ !cancelled() && steps.test.outputs.simulated == 'true' && steps.devices.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.devices }}
        key: ${{ steps.prepare.outputs.devices_key }}

    - name: Comment
      if: ${{ always() && steps.poster.outputs.folder != '' }}
      shell: /bin/sh -e {0}
      env:
        FASTCI_INPUT_POSTER: ${{ steps.poster.outputs.folder }}
        FASTCI_INPUT_REPORT: ${{ steps.prepare.outputs.report }}
      run: exec "$RUNNER_TEMP/fastci-environment/bin/python" -I -m fastci_action.action comment
