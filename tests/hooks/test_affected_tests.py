"""Through git and pre-commit where they matter, and otherwise in this process."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from fastci_hooks.affected_tests import before_commit, before_push

MANIFEST = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
CALLS_GIT = """\
    import os
    from lib.ops import double
    def test_git():
        assert double(0) == 0
        assert not {"GIT_DIR", "GIT_INDEX_FILE", "GIT_CONFIG_PARAMETERS"} & os.environ.keys()
    """


def attempt(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def hook(monkeypatch, capfd):
    for name in ("gc.set_threshold", "signal.signal"):
        monkeypatch.setattr(name, lambda *_: None)

    def run(entry, *arguments, **variables):
        monkeypatch.setattr(sys, "argv", ["hook", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        capfd.readouterr()
        with mock.patch.dict(os.environ, {f"PRE_COMMIT_{k}": v for k, v in variables.items()}):
            return entry(), "".join(capfd.readouterr())

    return run


def test_a_commit_is_judged_by_what_is_staged(checkout, arithmetic, monkeypatch, tmp_path):
    checkout.record(arithmetic, "--", "tests")
    # From this environment. scripts/try-hooks lets pre-commit build one.
    config, hooks = tmp_path / "hooks.yaml", [{**MANIFEST[0], "language": "system"}]
    config.write_text(yaml.safe_dump({"repos": [{"repo": "local", "hooks": hooks}]}))
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    assert attempt("pre-commit", "install", "--config", config)[0] == 0

    checkout.edit("lib/ops.py", "x * 2", "x * 3")
    checkout.write({"tests/test_new.py": "def test_new(): pass"})
    checkout.git("add", "--all")
    checkout.edit("lib/ops.py", "x * 3", "x + x")
    checkout.edit("lib/ops.py", "-x", "x")
    checkout.write({"tests/test_draft.py": "1 / 0", "lib/draft.py": ""})
    status, output = attempt("git", "commit", "-m", "Broken, and mended only on disk")
    assert status == 1
    assert "test_double failed" in output
    assert "not as committed: lib/draft.py." in output
    assert "test_negate" not in output
    assert "test_draft" not in output


def test_a_linked_worktree_borrows_the_evidence_and_tests_see_nothing_of_git(
    checkout, arithmetic, tmp_path
):
    files = {**arithmetic, "tests/test_git.py": CALLS_GIT}
    checkout.commit({f"sub/{name}": text for name, text in files.items()})
    assert attempt("fastci", "record", cwd="sub")[0] == 0
    checkout.git("worktree", "add", linked := tmp_path / "linked")
    hook = checkout.root / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nexec fastci-affected-tests --directory sub\n")
    hook.chmod(0o755)
    (linked / "sub/lib/ops.py").write_text(arithmetic["lib/ops.py"].replace("x * 2", "x + x"))
    status, output = attempt("git", "-c", "a.b=c", "commit", "--all", "-m", "Add", cwd=linked)
    assert status == 0, output
    assert "2 passed" in output


def test_comments_and_documents_run_nothing_and_a_deletion_is_tested(checkout, arithmetic, hook):
    checkout.record(arithmetic)
    nothing = 0, "FastCI ran no test: the change affects none.\n"
    checkout.edit("lib/ops.py", "def negate", "# A comment\ndef negate")
    checkout.git("add", "--all")
    assert hook(before_commit) == nothing

    checkout.edit("lib/ops.py", "x * 2", "x + x")
    checkout.commit()
    checkout.write({"README.md": "After code that the evidence predates"})
    checkout.git("add", "--all")
    assert hook(before_commit) == nothing

    checkout.git("rm", "lib/ops.py")
    status, output = hook(before_commit)
    assert status == 1
    assert "No module named 'lib.ops'" in output


def test_a_commit_keeps_to_its_budget_and_a_push_runs_the_rest(checkout, arithmetic, hook):
    checkout.record({**arithmetic, "pyproject.toml": "[tool.fastci]\nconfirm = false\n"})
    checkout.edit("lib/ops.py", "x * 2", "x")
    checkout.edit("lib/ops.py", "-x", "+x")
    checkout.git("add", "--all")
    status, output = hook(before_commit, "--budget", "0.001")
    assert (status, " deferred" in output) == (1, True)
    status, output = hook(before_commit)
    assert (status, "1 failed" in output) == (1, True)

    checkout.commit()
    for refs in ({"FROM_REF": "main", "TO_REF": "topic"}, {}):  # none with the root commit
        status, output = hook(before_push, **refs)
        assert (status, "2 failed" in output) == (1, True)
    status, output = hook(before_push, FROM_REF="main", TO_REF="main")
    assert (status, "not the commit that is checked out" in output) == (0, True)


def test_nothing_runs_without_evidence_or_before_the_first_commit(checkout, arithmetic, hook):
    checkout.write(arithmetic)
    checkout.git("add", "--all")
    for entry in (before_commit, before_push):
        status, output = hook(entry, "--", "-k", "a or b")
        assert status == 0
        assert "fastci record -- -k 'a or b'" in output
    assert checkout.fastci("record").status == 0
    assert hook(before_commit) == (0, "FastCI ran no test: this is the first commit.\n")
