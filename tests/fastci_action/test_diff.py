"""The analyser and the alignment, on generated programs, with their execution as the oracle."""

import ast
import importlib
import itertools
import random
import sys

import msgspec
import pytest

from fastci_action.project.environment import INJECTED_PATH
from fastci_action.source.diff import diff, displaced
from fastci_action.source.lines import lines_of, numbers_in
from fastci_action.source.outline import Outline

HEADERS = ["if x % {n} == 0:", "if x > {n}:", "for _ in range(x % 3):"]
SIMPLE = ["y += {n}", "y *= {n}", "return y + {n}", "z: int", "pass", "y //= x - {n}"]


@pytest.fixture
def outline(monkeypatch):
    monkeypatch.syspath_prepend(INJECTED_PATH)
    analyse = importlib.import_module("_fastci.analysis.outline").outline
    return lambda source: msgspec.convert(analyse(source.encode()), Outline)


def block(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.6:
            header = rng.choice([*HEADERS, "try:"]).format(n=rng.randint(2, 5))
            clauses = [header, "except ZeroDivisionError:" if header == "try:" else "else:"]
            for clause in clauses[: 2 if header == "try:" else rng.randint(1, 2)]:
                lines += [clause, *("    " + line for line in block(rng, depth - 1))]
        else:
            lines.append(rng.choice(SIMPLE).format(n=rng.randint(2, 5)))
    return lines


def program(lines):
    return "def f(x):\n    y = 1\n" + "".join(f"    {line}\n" for line in lines) + "    return y\n"


def execute(source, x):
    names, ran = {}, {1}

    def trace(frame, event, _):
        if frame.f_code.co_filename == "generated":
            ran.add(frame.f_lineno)
            return trace
        return None

    exec(compile(source, "generated", "exec"), names)
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        result = names["f"](x)
    except ZeroDivisionError:
        result = None
    finally:
        sys.settrace(previous)
    return result, lines_of(ran)


def test_a_run_that_meets_no_witness_gives_the_same_result(outline):
    spared = differing = 0
    for seed in range(400):
        rng = random.Random(seed)
        lines = block(rng, 3)
        edited, spot = list(lines), rng.randrange(len(lines))
        indent = lines[spot][: -len(lines[spot].lstrip())]
        edited[spot : spot + rng.randint(0, 1)] = [indent + each for each in block(rng, 1)]
        old, new = program(lines), program(edited)
        try:
            ast.parse(new)
        except SyntaxError:
            continue
        change = diff(outline(old), outline(new))
        witnesses = [each.statement.lines for edit in change.edits for each in edit.witnesses]
        for x in range(8):
            (before, ran), (after, ran_after) = execute(old, x), execute(new, x)
            differing += before != after
            if not any(ran & each for each in witnesses):
                spared += 1
                assert before == after, (old, new, x)
                assert not change.carry(ran) & ~ran_after, (old, new, x)
    assert spared > 300
    assert differing > 300


def test_reformatting_is_no_edit(outline):
    for module in (ast, random):
        with open(module.__file__, encoding="utf-8") as file:
            source = file.read()
        change = diff(outline(source), outline(ast.unparse(ast.parse(source))))
        assert change.kept
        assert not change.edits


def test_line_sets_round_trip():
    rng = random.Random(0)
    for _ in range(100):
        numbers = sorted(rng.sample(range(3000), rng.randint(0, 50)))
        assert numbers_in(lines_of(numbers)) == numbers


def test_displaced_are_those_in_an_inversion():
    rng = random.Random(0)
    for _ in range(300):
        before, after = (rng.sample("abcdefg", rng.randrange(8)) for _ in range(2))
        pairs = itertools.combinations([each for each in before if each in after], 2)
        inverted = [(a, b) for a, b in pairs if after.index(a) > after.index(b)]
        assert displaced(before, after) == {each for pair in inverted for each in pair}
