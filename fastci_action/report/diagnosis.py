"""A diagnosis with its stacks, as `fastci sim` and `fastci diagnose` print it."""

from collections.abc import Iterator

from c4 import Diagnosis
from fastci_action.report.wording import ranks
from fastci_action.support.text import printable

_MOST_COHORTS = 16
_MOST_RANKS = 16
_MOST_FRAMES = 30


def describe(found: Diagnosis) -> str:
    return "\n".join("  " * depth + printable(text) for depth, text in _outline(found))


def _outline(found: Diagnosis) -> Iterator[tuple[int, str]]:
    yield 0, f"{found.kind}{f' at {found.location}' * bool(found.location)}: {found.message}"
    cohorts = [cohort for cohort in found.cohorts if cohort.stack]
    for cohort in cohorts[:_MOST_COHORTS]:
        named, others = cohort.ranks[:_MOST_RANKS], len(cohort.ranks[_MOST_RANKS:])
        yield 1, f"{ranks(named)}{f' and {others:,} more' * bool(others)}: {cohort.doing}"
        yield from ((2, frame) for frame in cohort.stack[-_MOST_FRAMES:])
    if left_out := cohorts[_MOST_COHORTS:]:
        yield 1, f"and {len(left_out):,} more, which --json lists"
