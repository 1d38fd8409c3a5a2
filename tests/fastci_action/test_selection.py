"""Each case in selection/ is a project and a change to it. A full run of pytest is the oracle.

    == the case's name
    # where the fault was reported, if it was
    -- a file of the project, up to the next marker
    ++ a file that the change adds or replaces
    ~~ a file that it edits: old text => new text
    xx a file that it deletes
    $- a variable of the recording: NAME=value
    $+ a variable that the change sets

Tests named test_hit* must break and be selected. Tests named test_spared* must not be selected.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastci_action.project import context, interpreter
from fastci_action.project.analyser import Analyser

FOLDER = Path(__file__).with_name("selection")


def sections(marker, text):
    return re.findall(rf"^({marker}) (.*)\n((?:(?!(?:{marker}) ).*\n)*)", text, re.MULTILINE)


CASES = {
    f"{file.stem}: {name}": sections(r"--|\+\+|~~|xx|\$-|\$\+", body)
    for file in sorted(FOLDER.glob("*.txt"))
    for _, name, body in sections("==", file.read_text().replace("\\0", "\0"))
}


@pytest.fixture(scope="module")
def full_run():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, FOLDER / "oracle.py"], **pipes) as oracle:

        def run(root):
            output = root.parent / "full run"
            request = [str(root), dict(os.environ), str(output)]
            print(json.dumps(request), file=oracle.stdin, flush=True)
            oracle.stdout.readline()
            return output.read_text()

        yield run


@pytest.fixture(scope="module")
def started_once():
    """One probe of the interpreter and one analyser serve all cases, as they would answer alike."""
    inspect, facts = interpreter.inspect, {}

    def inspect_once(python, environment, root, files):
        if "PYTHONPATH" in environment:
            return inspect(python, environment, root, files)
        return facts.get(python) or facts.setdefault(python, inspect(python, environment, root, []))

    class Lasting(Analyser):
        def get_ready(self):
            pass

        def __exit__(self, *_):
            pass

    analyser = Lasting(sys.executable, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "inspect", inspect_once)
        patch.setattr(context, "Analyser", lambda *_: analyser)
        yield
    Analyser.__exit__(analyser, None, None, None)


@pytest.mark.usefixtures("started_once")
@pytest.mark.parametrize("case", CASES)
def test_selects_every_test_that_breaks(checkout, monkeypatch, full_run, case):
    for marker, name, _ in CASES[case]:
        if marker == "$-":
            monkeypatch.setenv(*name.split("=", 1))
    files = {name: text for marker, name, text in CASES[case] if marker == "--"}
    checkout.record({"lib/__init__.py": "", **files}, "--no-reduce")
    for marker, name, text in CASES[case]:
        if marker == "++":
            checkout.write({name: text})
        elif marker == "$+":
            monkeypatch.setenv(*name.split("=", 1))
        elif marker == "xx":
            (checkout.root / name).unlink()
        elif marker == "~~":
            path, _, edit = name.replace("\\n", "\n").partition(": ")
            checkout.edit(path, *edit.split(" => "))
    checkout.commit()

    plan = checkout.plan("--no-prune")
    assert plan.status == 0, plan.output
    full = full_run(checkout.root)
    broken = set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\S+)", full, re.MULTILINE))
    assert {name for name in plan.tests if "test_hit" in name} <= broken, full
    assert broken <= plan.decided("run")
    needless = {
        name: plan.tests[name]["reason"] for name in plan.decided("run") if "spared" in name
    }
    assert not needless
