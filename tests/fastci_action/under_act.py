"""action.yml and the documented workflows, linted and under act. Run it with scripts/try-action."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = """\
    inputs: {path: {}, key: {}, restore-keys: {default: ""}}
    runs:
      using: composite
      steps:
        - shell: bash
          env:
            FOLDER: ${{ inputs.path }}
            KEY: ${{ inputs.key }}
            PREFIX: ${{ inputs.restore-keys }}
          run: %s
    """
STUBS = {
    "../stubs/noop/action.yml": "runs: {using: composite, steps: [{shell: bash, run: 'true'}]}",
    "../stubs/download/action.yml": """\
        inputs: {path: {}, pattern: {}, run-id: {}, github-token: {}}
        runs:
          using: composite
          steps: [{shell: bash, run: 'cp -r "$ARTIFACTS" "${{ inputs.path }}"'}]
        """,
    "../stubs/cache/save/action.yml": CACHE % 'cp -r "$FOLDER" "$CACHE/$KEY"',
    "../stubs/cache/restore/action.yml": CACHE
    % 'for e in "$CACHE/${PREFIX:-$KEY}"*; do if [ -d "$e" ]; then mkdir -p "$FOLDER"; cp -rT "$e" "$FOLDER"; fi; done',
}


def documented(page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if "\njobs:" in block]


def test_the_linters_are_content(tmp_path):
    files = list((ROOT / ".github/workflows").iterdir())
    for number, workflow in enumerate(documented("docs/action.md")):
        files.append(tmp_path / f"{number}.yml")
        files[-1].write_text(workflow.replace("fastci@main", f"fastci@{'a' * 40}"))
    for command in (
        ["actionlint", *files],
        ["zizmor", "--offline", ROOT / "action.yml", *files],
        ["check-jsonschema", "--builtin-schema=vendor.github-workflows", *files],
        ["check-jsonschema", "--builtin-schema=vendor.github-actions", ROOT / "action.yml"],
    ):
        subprocess.run(command, check=True)


def test_a_push_records_and_a_pull_request_keeps_one_comment(checkout, arithmetic, api, tmp_path):
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
    assert [line.split()[1] for line in links] == ["lo:"], "act must have only loopback"

    workflow, relay = documented("README.md")[0], documented("docs/action.md")[-1]
    workflow = workflow.replace("    steps:", "    strategy: {matrix: {leg: [one]}}\n    steps:")
    workflow = re.sub(r"run: pip install .*", "run: python -m pytest --version", workflow)
    workflows = {".github/workflows/test.yml": workflow, ".github/workflows/comment.yml": relay}
    base = checkout.commit({**arithmetic, **STUBS, **workflows})
    shutil.copytree(ROOT, tmp_path / "action", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for folder in ("cache", "home", "artifacts"):
        (tmp_path / folder).mkdir()
    actions = {
        re.search(r"\S+/fastci@\S+", workflow)[0]: "action",
        re.search(r"actions/setup-python@\S+", workflow)[0]: "stubs/noop",
        re.search(r"actions/download-artifact@\S+", relay)[0]: "stubs/download",
        "actions/cache@"
        + re.search(r"cache/save@(\S+)", (ROOT / "action.yml").read_text())[1]: "stubs/cache",
    }
    variables = {
        "GITHUB_API_URL": api.url,
        "GITHUB_REPOSITORY": "o/r",
        "CACHE": tmp_path / "cache",
        "ARTIFACTS": tmp_path / "artifacts",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": os.environ["WHEELHOUSE"],
        "CUDA_VISIBLE_DEVICES": "",
    }

    def act(event, **payload):
        file = tmp_path / "event.json"
        file.write_text(json.dumps({"repository": {"default_branch": "main"}, **payload}))
        done = subprocess.run(
            [
                *("act", event, "-e", file, "-P", "ubuntu-latest=-self-hosted"),
                *("-s", "GITHUB_TOKEN=dummy", "--action-offline-mode", "--no-cache-server"),
                "--container-daemon-socket=-",
                *(f"--env={name}={value}" for name, value in variables.items()),
                *(f"--local-repository={name}={tmp_path / to}" for name, to in actions.items()),
            ],
            env={
                "PATH": os.environ["PATH"],
                "HOME": tmp_path / "home",
                "ACT_DISABLE_VERSION_CHECK": "1",
            },
        )
        return done.returncode

    def push_to_pull_request(old, new):
        checkout.git("switch", "topic")
        checkout.edit("lib/ops.py", old, new)
        api.head = checkout.commit()
        checkout.git("switch", "--detach", "main")  # act makes no trial merge
        checkout.git("merge", "--no-ff", "--no-edit", "topic")
        sides = {"base": {"ref": "main", "sha": base}, "head": {"ref": "topic", "sha": api.head}}
        return act("pull_request", number=7, pull_request={"number": 7, **sides})

    assert act("push", ref="refs/heads/main") == 0
    assert (len(os.listdir(tmp_path / "cache")), api.methods) == (1, [])
    checkout.git("branch", "topic")

    assert push_to_pull_request("* 2", "* 3") != 0
    assert "FastCI failed: 1 failed, 1 unaffected in `one`" in api.comments[0]["body"]

    assert push_to_pull_request("* 3", "+ x") == 0
    (comment,) = api.comments
    assert "FastCI passed: 1 passed, 1 unaffected" in comment["body"]
    assert [method for method in api.methods if method != "GET"] == ["POST", "PATCH"]
    assert len(os.listdir(tmp_path / "cache")) == 1

    report = {"verdict": "failed", "base": "", "head": "", "errors": ["of a fork"], "tests": []}
    (tmp_path / "artifacts/report.json").write_text(json.dumps(report))
    head = {
        "head_sha": api.head,
        "head_branch": "topic",
        "head_repository": {"full_name": "fork/r"},
    }
    assert act("workflow_run", workflow_run={"id": 1, "event": "pull_request", **head}) == 0
    assert "of a fork" in api.comments[1]["body"]
