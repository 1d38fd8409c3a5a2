"""Through pre-commit and `git commit`."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def commit(checkout, monkeypatch, tmp_path):
    """The published hook, run from this environment instead of one that pre-commit builds."""
    hook, *_ = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    config = {"repos": [{"repo": "local", "hooks": [{**hook, "language": "system"}]}]}
    checkout.write({".pre-commit-config.yaml": yaml.safe_dump(config)})
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    subprocess.run([sys.executable, "-m", "pre_commit", "install"], check=True)

    def attempt():
        checkout.git("add", "--all")
        done = subprocess.run(["git", "commit", "-m", "Try"], capture_output=True, text=True)
        return done.returncode, done.stderr

    return attempt


def test_the_hook_stops_a_commit_that_breaks_a_test(checkout, arithmetic, commit):
    checkout.write(arithmetic)
    status, output = commit()
    assert status == 0
    assert "fastci record" in output

    assert checkout.fastci("record", "--", "tests").status == 0
    checkout.edit("lib/ops.py", "x * 2", "x * 3")
    status, output = commit()
    assert status == 1
    assert "test_double" in output
    assert "test_negate" not in output

    checkout.edit("lib/ops.py", "x * 3", "x + x")
    status, output = commit()
    assert status == 0
    assert "1 passed" in output

    checkout.write({"pyproject.toml": "[tool.ruff]\n"})
    status, output = commit()
    assert status == 0
    assert "ran no test" in output
