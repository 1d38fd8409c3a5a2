"""Leaves out slow tests that reach the change just as a cheaper one does.

Equivalent tests still have different data, so this is a risk. It is taken only among tests that run
the same lines, their checks included, whose inputs are of one kind, and only where it buys time.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from itertools import combinations
from math import gcd

from fastci_action.evidence.model import Actor, Evidence
from fastci_action.select import Reason

_CHEAP_SECONDS = 0.25
_LEAST_SAVING_SECONDS = 1.0
_LEAST_SAVING_SHARE = 0.05
_SECOND_RUN_ODDS = 2  # a judgement: of changes with branches, two in three leave one untaken


def prune(
    selected: Mapping[str, Sequence[Reason]], evidence: Evidence, protected: Container[str]
) -> dict[str, str]:
    """For each test to leave out, the one that stands in for it."""

    def seconds(test: str) -> float:
        return evidence.tests[test].seconds if test in evidence.tests else 0

    candidates = {
        test: reasons
        for test, reasons in selected.items()
        if test not in protected and _is_candidate(test, reasons, evidence)
    }
    stand_ins: dict[str, str] = {}
    for tests in _equivalent(candidates, evidence):
        cheapest = min(tests, key=seconds)
        inputs = {test: evidence.tests[test].inputs or {} for test in sorted(tests, key=seconds)}
        kept = representatives(inputs, [test for test in tests if seconds(test) < _CHEAP_SECONDS])
        stand_ins |= {test: cheapest for test in tests if test not in kept}
    enough = max(_LEAST_SAVING_SECONDS, _LEAST_SAVING_SHARE * sum(map(seconds, selected)))
    if any(_has_branches(reason) for test in stand_ins for reason in selected[test]):
        enough = max(enough, _SECOND_RUN_ODDS * evidence.snapshot.startup_seconds)
    return stand_ins if sum(map(seconds, stand_ins)) >= enough else {}


def representatives(
    inputs: Mapping[str, Mapping[str, float | str]], given: Collection[str] = ()
) -> set[str]:
    """The first test, those `given`, and others until they differ in each way that all do."""
    kept = {next(iter(inputs)), *given}
    for name in sorted({name for each in inputs.values() for name in each}):
        values = {test: each.get(name, "") for test, each in inputs.items()}
        if _is_seed(name):
            continue
        numbers = [each for each in values.values() if not isinstance(each, str)]
        ends = {min(numbers), max(numbers)} if numbers else set()
        for test, value in values.items():
            is_end = value in ends and all(values[each] != value for each in kept)
            if is_end or _kind(value) not in {_kind(values[each]) for each in kept}:
                kept.add(test)
        for test, value in values.items():  # such as 13, among multiples of 4
            common = gcd(*(each for t in kept if isinstance(each := values[t], int)))
            if isinstance(value, int) and gcd(common, value) != common:
                kept.add(test)
    orders = {test: _order_of(each) for test, each in inputs.items()}
    for test, order in orders.items():  # such as the one kernel that is longer than its input
        if not order <= set().union(*(orders[each] for each in kept)):
            kept.add(test)
    return kept


def _order_of(inputs: Mapping[str, float | str]) -> set[tuple[str, str, bool, bool]]:
    numbers = [
        (name, n) for name, n in inputs.items() if not isinstance(n, str) and not _is_seed(name)
    ]
    return {(a, b, x < y, x == y) for (a, x), (b, y) in combinations(numbers, 2)}


def _is_seed(name: str) -> bool:
    """One is as good as another."""
    return "seed" in name.lower()


def _kind(value: float | str) -> Hashable:
    if isinstance(value, str):
        return value
    return (
        isinstance(value, int),
        value < 0,
        value == 0,
        abs(value) < 1,
        abs(value) == 1,
        value % 1 == 0,
    )


def _has_branches(reason: Reason) -> bool:
    """Then a line is often left uncovered, and pytest starts again for the pruned tests."""
    edit = reason.cause.edit if reason.cause else None
    return bool(edit and any(each.blocks for each in edit.new_statements))


def _is_candidate(test: str, reasons: Sequence[Reason], evidence: Evidence) -> bool:
    """A test is never left out for a change to its own file, or to anything but Python."""
    recording = evidence.tests.get(test)
    if not recording or recording.outcome != "passed" or recording.inputs is None:
        return False
    given = {n for name, n in recording.inputs.items() if name[0] != "#" and not _is_seed(name)}
    for reason in reasons:
        cause = reason.cause if reason.kind in ("runs", "depends") else None
        if not cause or not cause.edit or cause.path == recording.case.path:
            return False
        old = (each for place in cause.edit.old for each in place.statement.walk())
        statements = [*old, *cause.edit.new_statements]
        if any(given.intersection(each.integers) for each in statements):
            return False  # it may be a key of a table, or a case of its own
        if any(each.has_sides for each in statements):
            return False  # lines do not show which side ran
    return True


def _equivalent(selected: Mapping[str, Sequence[Reason]], evidence: Evidence) -> list[list[str]]:
    """The same lines and layout, and in changed files the same callers and kinds of argument."""
    causes = {test: {each.cause for each in selected[test] if each.cause} for test in selected}
    paths = {cause.path for each in causes.values() for cause in each}
    contexts = {
        (path, use.actor): use.contexts
        for path in paths
        for use in evidence.uses[path]
        if use.how == "ran"
    }
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for test, own in causes.items():
        recording, actor = evidence.tests[test], Actor("test", test)
        calls = frozenset((cause, contexts.get((cause.path, actor))) for cause in own)
        layout = recording.simulated, recording.gpus, recording.real_gpus, recording.pattern
        groups[recording.case.path, recording.route, recording.shared, calls, layout].append(test)
    return list(groups.values())
