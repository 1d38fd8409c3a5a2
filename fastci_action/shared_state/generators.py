"""Tests that draw from a global random generator which something before them seeded.

Their numbers are the same in every whole run, so they may come to rely on them. They are then
linked from one seeding to the next, and a change to the draws of one moves those of the rest.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from fastci_action.evidence.model import Draw, Recording
from fastci_action.execute.results import Result
from fastci_action.select import Reason
from fastci_action.source.diff import Diff

Draws = Mapping[str, Sequence[Draw]]  # by test, in pytest's order

_DRAWS = re.compile(r"rand|choice|shuffle|sample|uniform|normal|bernoulli|multinomial")
_ENDS_CHAIN = ("seeded", "randomised")


class Generators:
    def __init__(self, tests: Collection[str], recordings: Mapping[str, Recording]) -> None:
        """`tests` are those that pytest has now, in its order."""
        self._tests, self._recordings = tests, recordings
        self._recorded = {test: each.draws for test, each in recordings.items() if each.draws}
        self._of_fixture: dict[str, list[Draw]] = defaultdict(list)
        for draw in (each for draws in self._recorded.values() for each in draws if each.fixture):
            self._of_fixture[draw.fixture].append(draw)
        self._followed: set[tuple[str, str]] = set()

    def before_run(self, diffs: Iterable[Diff]) -> dict[str, Reason]:
        """The chains that lose a test, and the first ones if an import may draw otherwise."""
        found: dict[str, Reason] = {}
        for gone in (test for test in self._recorded if test not in self._tests):
            for name in {each.generator for each in self._recorded[gone]}:
                reason = Reason("unsure", f"{gone} is gone, which moved the generator of {name}")
                found |= dict.fromkeys(_chain(self._recorded, name, gone), reason)
        if _may_draw_at_import(diffs):
            for name in {each.generator for draws in self._recorded.values() for each in draws}:
                reason = Reason("unsure", f"an import may now move the generator of {name}")
                found |= dict.fromkeys(_chain({"": (), **self._recorded}, name, ""), reason)
        return {test: reason for test, reason in found.items() if test in self._tests}

    def follow_up(
        self, results: Mapping[str, Result], skipped: Container[str]
    ) -> dict[str, Reason]:
        """The chains through tests that drew otherwise than on the base, but for the `skipped`."""
        now = {
            test: results[test].test.draws if test in results else self._recorded.get(test, ())
            for test in self._tests
        }
        found: dict[str, Reason] = {}
        for test, name in sorted(set(self._departures(results)) - self._followed):
            if test in skipped or test not in now:
                continue
            as_recorded = now | {test: self._recorded.get(test, ())}  # it may have lost a seeding
            chain = _chain(now, name, test) or _chain(as_recorded, name, test)
            self._followed.update((each, name) for each in (test, *chain))
            if chain and not _ran_as_one(chain, name, results):
                text = f"it draws from the generator of {name}, which {test} now moves otherwise"
                found |= dict.fromkeys(chain, Reason("depends", text))
        return found

    def _departures(self, results: Mapping[str, Result]) -> Iterator[tuple[str, str]]:
        """Which test sets a fixture up depends on which run, so its draws are compared apart."""
        drew = {each.fixture for result in results.values() for each in result.test.draws}
        for test, result in results.items():
            now, before = result.test.draws, self._recorded.get(test, ())
            for draw in now:
                known = self._of_fixture[draw.fixture] if draw.fixture else before
                if not any(_is_same(draw, each) for each in known):
                    yield test, draw.generator
            for draw in (each for each in before if not each.fixture):
                if not any(_is_same(draw, each) for each in now):
                    yield test, draw.generator
            for fixture in (each.name for each in result.test.fixtures if each.name not in drew):
                yield from ((test, each.generator) for each in self._of_fixture[fixture])


def _is_same(one: Draw, other: Draw) -> bool:
    if (one.generator, one.rank, one.fixture) != (other.generator, other.rank, other.fixture):
        return False
    effects = {one.effect, other.effect}
    is_alike = len(effects) == 1 or effects == {"seeded", "restored"}
    return effects == {"restored"} or (is_alike and one.amount == other.amount)


def _chain(draws: Draws, generator: str, test: str) -> list[str]:
    """From the seeding before `test` to the last one whose numbers it moves. Empty if none is."""
    own = {t: [d for d in each if d.generator == generator] for t, each in draws.items()}
    tests = [each for each in own if own[each] or each == test]
    place = tests.index(test)

    def last_effect(each: str) -> str:
        return next((d.effect for d in reversed(own[each]) if d.effect in _ENDS_CHAIN), "")

    end = next((n for n in range(place + 1, len(tests)) if last_effect(tests[n])), len(tests) - 1)
    heirs = [n for n in range(place + 1, end + 1) if any(each.inherits for each in own[tests[n]])]
    if not heirs:
        return []
    start = next((n for n in range(place, 0, -1) if last_effect(tests[n])), 0)
    origin = last_effect(tests[start])
    is_seeded = origin == "seeded" or (not origin and own[tests[heirs[0]]][0].was_seeded)
    return tests[start : heirs[-1] + 1] if is_seeded else []


def _ran_as_one(chain: Sequence[str], generator: str, results: Mapping[str, Result]) -> bool:
    """In one process and in their order, with no other test that draws before their end."""
    if not all(test in results for test in chain):
        return False
    for earlier, later in pairwise(results[test] for test in chain):
        if earlier.process != later.process or earlier.started_at > later.started_at:
            return False
    last = results[chain[-1]]
    return not any(
        draw.generator == generator
        for test, each in results.items()
        if each.process == last.process and each.started_at < last.started_at and test not in chain
        for draw in each.test.draws
    )


def _may_draw_at_import(diffs: Iterable[Diff]) -> bool:
    edited = (place for diff in diffs for edit in diff.edits for place in (*edit.old, *edit.new))
    places = (each for place in edited for each in place.walk(enter_functions=False))
    return any(
        _DRAWS.search(call) for p in places if p.runs_at_import for call in p.statement.calls
    )
