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
    checkout.write({"tests/test_draft.py": "1 / 0"})
    status, output = attempt("git", "commit", "-m", "Broken, and mended only on disk")
    assert status == 1
    assert "test_double failed" in output
    assert "test_negate" not in output
    assert "test_draft" not in output


def install(checkout, *arguments):
    hook = checkout.root / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\nexec fastci-affected-tests {' '.join(arguments)}\n")
    hook.chmod(0o755)


def test_a_linked_worktree_tests_its_own_code_by_the_main_ones_evidence(
    checkout, arithmetic, tmp_path, monkeypatch
):
    files = {**arithmetic, "tests/test_git.py": CALLS_GIT}
    checkout.commit({f"sub/{name.replace('lib/', 'src/lib/')}": files[name] for name in files})
    monkeypatch.setenv("PYTHONPATH", f"{checkout.root}/sub/src")  # as an editable install
    monkeypatch.chdir("sub")
    assert checkout.fastci("record").status == 0
    checkout.git("worktree", "add", linked := tmp_path / "linked")
    install(checkout, "--directory", "sub")
    checkout.edit("../linked/sub/src/lib/ops.py", "def negate", "def half(x): pass\ndef negate")
    checkout.edit("../linked/sub/tests/test_git.py", "import double", "import double, half")
    status, output = attempt("git", "-c", "a.b=c", "commit", "--all", "-m", "Add", cwd=linked)
    assert (status, "3 passed" in output) == (0, True), output


def test_a_commit_that_lacks_a_file_which_it_needs_fails(checkout, arithmetic, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2secret")  # which the store has only by name
    checkout.record(arithmetic, "--", "-k", "not hunter2secret")
    install(checkout)
    checkout.edit("lib/ops.py", "    return -x", "    from lib import signs\n    return -x")
    checkout.write({"lib/signs.py": ""})
    status, output = attempt("git", "commit", "--all", "-m", "Forget a file")
    assert (status, "cannot import name 'signs'" in output) == (1, True), output
    assert "not committed of lib/signs.py." in output
    assert checkout.git("status", "--short").split() == ["M", "lib/ops.py", "??", "lib/signs.py"]
    assert len(checkout.git("worktree", "list").splitlines()) == 1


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


def test_a_commit_keeps_to_its_budget_and_a_push_tests_just_what_it_sends(
    checkout, arithmetic, hook
):
    checkout.record({**arithmetic, "pyproject.toml": "[tool.fastci]\nconfirm = false\n"})
    checkout.edit("lib/ops.py", "x * 2", "x")
    checkout.edit("lib/ops.py", "-x", "+x")
    checkout.git("add", "--all")
    status, output = hook(before_commit, "--budget", "0.001")
    assert (status, " deferred" in output) == (1, True)
    status, output = hook(before_commit)
    assert (status, "1 failed" in output) == (1, True)

    checkout.commit()
    checkout.git("restore", "--staged", "--worktree", "--source=main", "lib")
    status, output = hook(before_push)  # with no refs, as when it has the root commit
    assert (status, "2 failed" in output) == (1, True)
    checkout.git("switch", "main")
    status, output = hook(before_push, FROM_REF="main", TO_REF="topic")
    assert (status, "2 failed" in output) == (1, True)


def test_nothing_runs_without_evidence_or_before_the_first_commit(checkout, arithmetic, hook):
    checkout.write(arithmetic)
    checkout.git("add", "--all")
    for entry in (before_commit, before_push):
        status, output = hook(entry, "--", "-k", "a or b")
        assert status == 0
        assert "fastci record -- -k 'a or b'" in output
    assert checkout.fastci("record").status == 0
    assert hook(before_commit) == (0, "FastCI ran no test: this is the first commit.\n")
