"""Each case in selection/ is a project and a change to it. A full run of pytest is the oracle.

    == the case's name
    # where the fault was reported, if it was
    -- a file of the project, up to the next marker
    ++ a file that the change adds or replaces
    ~~ a file that it edits: old text => new text
    xx a file that it deletes

Tests named test_hit* must break and be selected. Tests named test_spared* must not be selected.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def sections(marker, text):
    return re.findall(rf"^({marker}) (.*)\n((?:(?!(?:{marker}) ).*\n)*)", text, re.MULTILINE)


CASES = {
    f"{file.stem}: {name}": sections(r"--|\+\+|~~|xx", body)
    for file in sorted(Path(__file__).with_name("selection").glob("*.txt"))
    for _, name, body in sections("==", file.read_text().replace("\\0", "\0"))
}


@pytest.mark.parametrize("case", CASES)
def test_selects_every_test_that_breaks(checkout, case):
    files = {name: text for marker, name, text in CASES[case] if marker == "--"}
    checkout.record({"lib/__init__.py": "", **files}, "--no-reduce")
    for marker, name, text in CASES[case]:
        if marker == "++":
            checkout.write({name: text})
        elif marker == "xx":
            (checkout.root / name).unlink()
        elif marker == "~~":
            path, _, edit = name.replace("\\n", "\n").partition(": ")
            checkout.edit(path, *edit.split(" => "))
    checkout.commit()

    plan = checkout.plan("--no-prune")
    assert plan.status == 0, plan.output
    full = subprocess.run([sys.executable, "-m", "pytest", "-rfE"], capture_output=True, text=True)
    broken = set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\S+)", full.stdout, re.MULTILINE))
    assert {name for name in plan.tests if "test_hit" in name} <= broken, full.stdout
    assert broken <= plan.decided("run")
    needless = {
        name: plan.tests[name]["reason"] for name in plan.decided("run") if "spared" in name
    }
    assert not needless
