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

import pytest

FOLDER = Path(__file__).with_name("selection")


def sections(marker, text):
    return re.findall(rf"^({marker}) (.*)\n((?:(?!(?:{marker}) ).*\n)*)", text, re.MULTILINE)


CASES = {
    f"{file.stem}: {name}": sections(r"--|\+\+|~~|xx|\$-|\$\+", body)
    for file in sorted(FOLDER.glob("*.txt"))
    for _, name, body in sections("==", file.read_text().replace("\\0", "\0"))
}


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
