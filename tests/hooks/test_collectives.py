import inspect
import random
import re
import sys
from collections import Counter
from pathlib import Path
from textwrap import indent

import pytest

from fastci_hooks import collectives
from fastci_hooks.collectives.operations import GROUP_PLACES

_, *CASES = Path(__file__).with_name("collectives.txt").read_text().split("\n=== ")
FAULTY = "if rank == 0:\n    dist.barrier()\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.partition("\n")[0])
def test_exactly_the_marked_lines_are_reported(case):
    files = [each.split("\n", 1) for each in case.split("\n--- ")]
    files[0][0] = "main.py"
    for name, text in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    lines = enumerate(files[0][1].splitlines(), 1)
    marked = [(number, rule) for number, line in lines for rule in re.findall("# <(.*)>", line)]
    found = collectives.findings_in(Path("main.py"))
    assert [(each.node.lineno, each.rule) for each in found] == marked


def test_the_check_agrees_with_running_each_rank():
    """On random functions with one rank check, whose other conditions all hold."""
    choose, outcomes = random.Random(0).choice, Counter()
    for number in range(300):
        sides = [
            choose(["pass", "dist.barrier()", "dist.reduce()"]) + choose(["", "\nreturn"])
            for _ in range(2)
        ]
        test = choose(["rank == 0", "not rank", "1 <= rank", "rank % 2", "rank in (1, 2)", "flag"])
        body = f"if {test}:\n{indent(sides[0], ' ')}\nelse:\n{indent(sides[1], ' ')}"
        body = choose(["if flag:\n{}", "try:\n{}\nfinally: pass"]).format(indent(body, " "))
        source = f"def f(rank, flag, dist):\n{indent(body, ' ')}\n dist.all_reduce()\n"
        exec(source, names := {})
        is_faulty = len({_calls_by(names["f"], rank) for rank in range(4)}) > 1
        (file := Path(f"{number}.py")).write_text(source)
        assert bool(collectives.findings_in(file)) == is_faulty, source
        outcomes[is_faulty] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def _calls_by(function, rank):
    calls = []

    class Dist:
        def __getattr__(self, name):
            return lambda: calls.append(name)

    function(rank, True, Dist())
    return tuple(calls)


def test_groups_are_looked_for_where_torch_takes_them():
    import torch.distributed as dist

    for name, place in GROUP_PLACES.items():
        assert list(inspect.signature(getattr(dist, name)).parameters)[place] == "group", name


@pytest.fixture
def check(monkeypatch, capsys):
    def run(files):
        for name, content in files.items():
            Path(name).write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["", *files])
        monkeypatch.setattr("gc.disable", lambda: None)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        return collectives.main(), "".join(capsys.readouterr())

    return run


def test_a_file_reads_the_same_however_it_was_saved(check):
    text = f"{FAULTY}    dist.reduce('é\\d')  # fastci: ignore\n"
    forms = {
        "plain.py": f"#\n{text}".encode(),
        "windows.py": f"#\n{text}".replace("\n", "\r\n").encode("utf-8-sig"),
        "mac.py": f"#\n{text}".replace("\n", "\r").encode(),
        "latin.py": f"# coding: latin-1\n{text}".encode("latin-1"),
    }
    status, output = check(forms)
    assert status == 1
    assert output.splitlines()[:-1] == [
        f"{name}:3:5: rank-only-collective: `dist.barrier` is reached by only some ranks: "
        "see `rank == 0` on line 2"
        for name in forms
    ]
    assert check({"clean.py": b"dist.barrier()", "empty.py": b""}) == (0, "")


def test_a_file_that_cannot_be_parsed_is_named_and_the_rest_are_checked(check):
    files = {"new.py": b"\nx = y ?? z", "wide.py": FAULTY.encode("utf-16"), "a.py": FAULTY.encode()}
    status, output = check(files)
    assert status == 2
    assert re.search(r"new.py: not checked: Python 3.* line 2.*language_version", output)
    assert "wide.py: not checked" in output
    assert "a.py:2:5" in output
