import json
import os
import site
import subprocess
import sys
import venv
from xml.etree import ElementTree

import pytest

from fastci_action.errors import UserError
from fastci_action.project.environment import injected
from fastci_action.replay import measuring
from fastci_action.replay.checkout import Checkout

pytestmark = pytest.mark.usefixtures("started_once")

IMPORT_HOOK = """\
import sys
from importlib.util import spec_from_file_location
class Finder:
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, {!r}) if name == "hooked" else None
sys.meta_path.append(Finder)
"""


def state_of(checkout):
    """A file that was rewritten and put back has a new ctime."""
    files = [*checkout.root.glob("[!.]*/**/*"), *checkout.root.glob(".git/[iH]*")]
    return {each: each.stat().st_ctime_ns for each in files}, checkout.git("worktree", "list")


def environment_with(checkout, files):
    venv.create(checkout.root / ".venv", symlinks=True)
    (packages,) = checkout.root.glob(".venv/lib/*/site-packages")
    files = {"outer.pth": site.getsitepackages()[0], **files}
    checkout.write({packages / name: text for name, text in files.items()})
    return packages


def test_history_is_measured_and_resumed(checkout, arithmetic, monkeypatch):
    hidden = "import posix\ndef test_blind(): assert not posix.access('flag.md', 0)\n"
    files = {name.replace("lib/", "src/lib/"): text for name, text in arithmetic.items()}
    first = checkout.commit({**files, "tests/test_blind.py": hidden, ".gitignore": ".venv/"})
    environment_with(checkout, {"editable.pth": str(checkout.root / "src")})
    checkout.edit("src/lib/ops.py", "x * 2", "x + x")
    checkout.git("commit", "-am", "Add <b> & double")
    checkout.commit({"flag.md": "FastCI cannot see that a test looks for this"})
    command = [
        "replay",
        f"{first}..main",
        "--python=.venv/bin/python",
        "--seed-faults=0",
        "--json=../r.json",
        "--chart=../r.svg",
    ]

    checkout.edit("src/lib/ops.py", "-x", "unfinished")
    before = state_of(checkout)
    measure, measured = measuring.Bench.measure, []

    def interrupted_once(bench, step):
        measured.append(step.subject)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(bench, step)

    monkeypatch.setattr(measuring.Bench, "measure", interrupted_once)
    assert checkout.fastci(*command).status == 130
    ended = checkout.fastci(*command)
    assert (ended.status, measured) == (1, ["Add <b> & double", "Change", "Change"]), ended.output
    assert state_of(checkout) == before

    replay = json.loads((checkout.root.parent / "r.json").read_text())
    edit, flag = replay["commits"]
    assert (edit["breaks"], edit["lines_kept"], edit["lines_covered"]) == (False, 1, 1)
    assert (edit["seeded"]["breaks"], edit["seeded"]["missed"]) == (True, False)
    assert edit["seeded"]["failed_tests"] == ["tests/test_ops.py::test_double"]
    assert edit["seeded"]["fastci"]["first_failure_seconds"] is not None
    assert (flag["breaks"], flag["missed"], flag["seeded"]) == (True, True, None)
    assert flag["missed_tests"] == ["tests/test_blind.py::test_blind"]
    assert "Failures missed: 1 of 2" in ended.output
    chart = ElementTree.parse(checkout.root.parent / "r.svg").getroot()
    assert "Add <b> & double" in "".join(chart.itertext())


def test_a_failure_that_does_not_come_again_is_no_miss(checkout, arithmetic):
    second_run_fails = f"""\
        def test_flaky():
            with open("{checkout.root.parent}/runs", "a") as file:
                file.write(".")
                assert file.tell() != 2
        """
    checkout.commit({**arithmetic, "tests/test_flaky.py": second_run_fails})
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    checkout.commit()
    ended = checkout.fastci("replay", "main~1..main")
    assert (ended.status, "flaky: tests/test_flaky.py::test_flaky" in ended.output) == (0, True)


def test_it_refuses_a_range_that_it_cannot_read(checkout, arithmetic):
    checkout.commit(arithmetic)
    for commits, said in ("main", "no range"), ("main..main", "no commit"), ("x..y", "cannot list"):
        ended = checkout.fastci("replay", commits)
        assert (ended.status, said in ended.output) == (2, True), ended.output


def test_every_kind_of_install_imports_the_commit_in_hand(checkout):
    sources = ["src/by_path", "code", "strict/linked", "copied"]
    modules = [f"{folder}/__init__.py" for folder in sources] + ["src/space/inner.py"]
    old = checkout.commit(
        {".gitignore": ".venv/\nbuilt.py", **dict.fromkeys(modules, "AGE = 'old'")}
    )
    checkout.commit({**dict.fromkeys(modules, "AGE = 'new'"), "code/added.py": ""})
    checkout.write({"src/by_path/built.py": "AGE = 'built'"})
    packages = environment_with(
        checkout,
        {
            "editable.pth": f"{checkout.root}/src\nimport hook",
            "hook.py": IMPORT_HOOK.format(f"{checkout.root}/code/__init__.py"),
            "copied/__init__.py": "AGE = 'new'",
            "copied/built.py": "AGE = 'built'",
            "sitecustomize.py": "AGE = 'own'",
        },
    )
    (packages / "linked").symlink_to(checkout.root / "strict/linked")
    names = "by_path hooked linked copied space.inner by_path.built copied.built sitecustomize"
    script = f"""import importlib
for name in {names.split()} + ["hooked.added"]: print(importlib.import_module(name).AGE)"""
    with Checkout("name", checkout.root / ".fastci") as ours:
        ours.visit(old)
        copies = json.dumps({str(packages / "copied"): "copied"})
        given = {**os.environ, "FASTCI_ROOT": str(ours.root), "FASTCI_COPIES": copies}
        command = [checkout.root / ".venv/bin/python", "-c", script]
        done = subprocess.run(command, env=injected(given), cwd="/", capture_output=True, text=True)
    assert done.stdout.split() == ["old"] * 5 + ["built", "built", "own"], done.stderr
    assert "No module named 'hooked.added'" in done.stderr


@pytest.mark.parametrize("is_killed", [False, True])
def test_submodules_and_ignored_files_are_lent_and_nothing_stays(checkout, is_killed):
    checkout.commit({"inner.txt": "", ".gitignore": "out/"})
    checkout.git("-c", "protocol.file.allow=always", "submodule", "add", checkout.root, "vendor")
    head = checkout.commit({"out/result": "the user's"})
    if is_killed:
        killed = f"import os, pathlib, {Checkout.__module__} as m\n"
        killed += "c = m.Checkout('name', pathlib.Path('.fastci')); os._exit(0)"
        subprocess.run(
            [sys.executable, "-c", killed], env={**os.environ, "TMPDIR": ".."}, check=True
        )
    with Checkout("name", checkout.root / ".fastci") as ours:
        ours.visit(head)
        assert (ours.root / "vendor/inner.txt").exists()
        assert (ours.root / "out/result").read_text() == "the user's"
        (ours.root / "out/result").write_text("a test's")
    assert (checkout.root / "out/result").read_text() == "the user's"
    for folder in (".", "vendor"):
        assert len(checkout.git("-C", folder, "worktree", "list").splitlines()) == 1
    assert not ours.root.exists()


def test_an_ignored_folder_that_is_too_large_to_copy_is_refused(checkout, monkeypatch):
    monkeypatch.setattr("fastci_action.replay.checkout._MOST_COPIED", 1 << 20)
    checkout.commit({".gitignore": "data/\nenv/", "env/pyvenv.cfg": "", "env/big": "x" * (2 << 20)})
    with Checkout("name", checkout.root / ".fastci") as ours:
        assert (ours.root / "env/big").is_symlink()
    checkout.write({"data/shard": "x" * (2 << 20)})
    with pytest.raises(UserError, match="data is over 1 MiB"):
        Checkout("name", checkout.root / ".fastci")
    assert len(checkout.git("worktree", "list").splitlines()) == 1
