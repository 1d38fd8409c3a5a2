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

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fastci_action.project import context, interpreter
from fastci_action.project.analyser import Analyser

FOLDER = Path(__file__).with_name("selection")
PROBED = {}


def sections(marker, text):
    return re.findall(rf"^({marker}) (.*)\n((?:(?!(?:{marker}) ).*\n)*)", text, re.MULTILINE)


CASES = {
    f"{file.stem}: {name}": sections(r"--|\+\+|~~|xx|\$-|\$\+", body)
    for file in sorted(FOLDER.glob("*.txt"))
    for _, name, body in sections("==", file.read_text().replace("\\0", "\0"))
}


@pytest.fixture(scope="session")
def forked_python():
    with TemporaryDirectory() as folder:  # pytest's own are too long a path for a socket
        command = [sys.executable, FOLDER / "fork_server.py", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            yield f"{folder}/python"


@pytest.fixture(scope="session")
def lasting_analyser():
    class Lasting(Analyser):
        def get_ready(self):
            pass

        def __exit__(self, *_):
            pass

    analyser = Lasting(sys.executable, {})
    yield analyser
    Analyser.__exit__(analyser, None, None, None)


@pytest.fixture
def started_once(monkeypatch, lasting_analyser):
    """One probe of the interpreter and one analyser serve all cases, as they would answer alike."""
    inspect = interpreter.inspect

    def inspect_once(python, environment, root, files):
        if "PYTHONPATH" in environment:
            return inspect(python, environment, root, files)
        if python not in PROBED:
            PROBED[python] = inspect(python, environment, root, [])
        return PROBED[python]

    monkeypatch.setattr(interpreter, "inspect", inspect_once)
    monkeypatch.setattr(context, "Analyser", lambda *_: lasting_analyser)


@pytest.mark.usefixtures("started_once")
@pytest.mark.parametrize("case", CASES)
def test_selects_every_test_that_breaks(checkout, monkeypatch, forked_python, case):
    # Only a real start shows the variables that Python and the import of pytest read.
    has_variables = any(marker[0] == "$" for marker, _, _ in CASES[case])
    python = sys.executable if has_variables else forked_python
    for marker, name, _ in CASES[case]:
        if marker == "$-":
            monkeypatch.setenv(*name.split("=", 1))
    files = {name: text for marker, name, text in CASES[case] if marker == "--"}
    checkout.record({"lib/__init__.py": "", **files}, "--no-reduce", "--python", python)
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

    plan = checkout.plan("--no-prune", "--python", python)
    assert plan.status == 0, plan.output
    oracle = [python, "-m", "pytest", "-rfE", "--tb=line"]
    full = subprocess.run(oracle, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    assert re.search(r"^=+ .* in [\d.]+s", full, re.MULTILINE), full
    broken = set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\S+)", full, re.MULTILINE))
    assert {name for name in plan.tests if "test_hit" in name} <= broken, full
    assert broken <= plan.decided("run")
    needless = {
        name: plan.tests[name]["reason"] for name in plan.decided("run") if "spared" in name
    }
    assert not needless
