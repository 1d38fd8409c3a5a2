"""All four hooks, as a user installs them. Run it with scripts/try-hooks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
PYPROJECT = """\
    [project]
    name = "sample"
    version = "1"
    requires-python = ">=3.10"
    dependencies = ["pytest"]
    [tool.poetry]
    package-mode = false
    """


def attempt(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def succeed(*command):
    status, output = attempt(*command)
    assert status == 0, output
    return output.strip()


@pytest.mark.parametrize(("runner", "manager"), [("pre-commit", "poetry"), ("prek", "uv")])
def test_the_hooks_install_and_run(runner, manager, checkout, arithmetic, monkeypatch, tmp_path):
    runner, fastci = shutil.which(runner), shutil.which("fastci")
    # No environment is activated, as when an editor commits.
    others = [each for each in os.get_exec_path() if Path(each).parent != Path(sys.prefix)]
    monkeypatch.setenv("PATH", os.pathsep.join(others))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    for name in ("PRE_COMMIT_HOME", "PREK_HOME", "POETRY_VIRTUALENVS_PATH"):
        monkeypatch.setenv(name, str(tmp_path / name))

    manifest = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    repo = {
        "repo": ROOT.as_uri(),
        "rev": succeed("git", "-C", ROOT, "rev-parse", "HEAD"),
        "hooks": [{"id": hook["id"]} for hook in manifest],
    }
    config = yaml.safe_dump({"repos": [repo]})
    checkout.write({**arithmetic, ".pre-commit-config.yaml": config, "pyproject.toml": PYPROJECT})
    checkout.write({".gitignore": ".venv\n"})
    succeed(manager, "sync" if manager == "uv" else "install")
    succeed(runner, "install", "-t", "pre-commit", "-t", "pre-push")

    def commit(files):
        checkout.write(files)
        checkout.git("add", "--all")
        status, output = attempt("git", "commit", "-m", "Try")
        if status:
            checkout.git("reset", "--hard")
        return status, output

    status, output = commit({})
    assert (status, "fastci record" in output) == (0, True), output
    succeed(manager, "run", fastci, "record")
    checkout.git("init", "--bare", remote := tmp_path / "remote")
    checkout.git("remote", "add", "origin", remote)
    succeed("git", "push", "origin", "main")

    broken = {"lib/ops.py": arithmetic["lib/ops.py"].replace("x * 2", "x * 3")}
    for files, expected, words in [
        ({"README.md": "Words"}, 0, "affects none"),
        ({"lib/ops.py": arithmetic["lib/ops.py"].replace("x * 2", "x + x")}, 0, "1 passed"),
        (broken, 1, "test_double failed"),
        ({"train.py": "if rank == 0:\n    dist.barrier()\n"}, 1, "train.py:2:5: rank-only"),
        ({"ci/topology.json": "{}"}, 1, "ci/topology.json"),
    ]:
        status, output = commit(files)
        assert (status, words in output) == (expected, True), output

    checkout.write(broken)
    checkout.git("commit", "--all", "--no-verify", "-m", "Break")
    status, output = attempt("git", "push", "origin", "main")
    assert (status, "test_double failed" in output) == (1, True), output
