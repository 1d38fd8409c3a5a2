"""Puts the likeliest failures per second first, and chooses what fits a budget."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence

from fastci_action.evidence.model import Case, Recording
from fastci_action.order.risk import Risk

_SHORTEST_SECONDS = 0.001


def order(
    cases: Sequence[Case],
    risks: Mapping[str, Risk],
    seconds: Mapping[str, float],
    recordings: Mapping[str, Recording],
    order_bound: Container[str],
) -> list[Case]:
    """Whole files move: within one, tests share fixtures and often rely on their order.

    Files that share a costly fixture move as one. Those with a test that shares state, or is
    known to depend on order, go first, as they were recorded.
    """
    fixtures = {
        case.path: recordings[case.id].costly_fixture
        for case in cases
        if case.id in recordings and recordings[case.id].costly_fixture
    }
    bound_files = {case.path for case in cases if case.id in order_bound}
    blocks = defaultdict(list)
    for case in cases:
        if case.path not in bound_files:
            blocks[fixtures.get(case.path, case.path)].append(case)
    ranked = sorted(
        blocks.values(), key=lambda block: -_per_second([case.id for case in block], risks, seconds)
    )
    first = [case for case in cases if case.path in bound_files]
    return [case for block in (first, *ranked) for case in block]


def over_budget(
    tests: Collection[str], risks: Mapping[str, Risk], seconds: Mapping[str, float], budget: float
) -> set[str]:
    """Never all: a run that checks nothing has no verdict."""
    ranked, left_out = sorted(tests, key=lambda test: -_per_second([test], risks, seconds)), set()
    for test in ranked:
        if seconds[test] <= budget:
            budget -= seconds[test]
        else:
            left_out.add(test)
    return left_out.difference(ranked[:1]) if len(left_out) == len(ranked) else left_out


def _per_second(
    tests: Sequence[str], risks: Mapping[str, Risk], seconds: Mapping[str, float]
) -> float:
    length = sum(max(seconds[test], _SHORTEST_SECONDS) for test in tests)
    return sum(risks[test].score for test in tests) / length
