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
_IMPORTS = ""  # in place of a test, before the first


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
        draws = {_IMPORTS: (), **self._recorded}
        may_draw = bool(self._recorded) and _may_draw_at_import(diffs)
        for name in sorted({each.generator for own in draws.values() for each in own}):
            drawing = (test for test in draws if any(d.generator == name for d in draws[test]))
            moved = {test for test in drawing if test not in self._tests} | {*[_IMPORTS] * may_draw}
            for first, chain in _chains(draws, name, moved):
                cause = "an import may draw otherwise" if first == _IMPORTS else f"{first} is gone"
                text = f"it draws from the generator of {name}, and {cause}"
                found |= dict.fromkeys(chain, Reason("unsure", text))
        return {test: reason for test, reason in found.items() if test in self._tests}

    def follow_up(
        self, results: Mapping[str, Result], skipped: Container[str]
    ) -> dict[str, Reason]:
        """The chains through tests that drew otherwise than on the base, but for the `skipped`."""
        recorded = {test: self._recorded.get(test, ()) for test in self._tests}
        now = recorded | {test: results[test].test.draws for test in recorded.keys() & results}
        departures = set(self._departures(results)) - self._followed
        self._followed |= departures
        found: dict[str, Reason] = {}
        for name in sorted({name for _, name in departures}):
            moved = {test for test, each in departures if each == name and test not in skipped}
            order = _RunOrder(results, name)
            # A test that has lost its seeding begins a chain only as it was recorded.
            for first, chain in (*_chains(recorded, name, moved), *_chains(now, name, moved)):
                self._followed.update((test, name) for test in chain)
                if not order.has(chain):
                    text = f"it draws from the generator of {name}, which {first} moves otherwise"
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


def _seeding(draws: Sequence[Draw], generator: str) -> str:
    """The last of its effects that does not go on from the state that it found."""
    own = (each.effect for each in reversed(draws) if each.generator == generator)
    return next((effect for effect in own if effect in ("seeded", "randomised")), "")


def _chains(draws: Draws, generator: str, moved: Container[str]) -> Iterator[tuple[str, list[str]]]:
    """From a seeding to the last test that inherits it, with its first that is `moved`."""
    chain: list[str] = []
    seeding, first, end = "", None, 0
    for test, all_own in draws.items():
        own = [each for each in all_own if each.generator == generator]
        if not own and test not in moved:
            continue
        chain.append(test)
        is_seeded = seeding == "seeded" or (not seeding and bool(own) and own[0].was_seeded)
        if first is not None and is_seeded and any(each.inherits for each in own):
            end = len(chain)
        if again := _seeding(own, generator):
            if first is not None and end:
                yield first, chain[:end]
            chain, seeding, first, end = [test], again, None, 0
        if first is None and test in moved:
            first = test
    if first is not None and end:
        yield first, chain[:end]


class _RunOrder:
    """Of the tests that have run, and those among them that drew from one generator."""

    def __init__(self, results: Mapping[str, Result], generator: str) -> None:
        self._results, self._generator = results, generator
        self._drawing: dict[str, list[str]] = defaultdict(list)  # by process
        self._drew_before: dict[str, int] = {}
        for test in sorted(results, key=lambda each: results[each].started_at):
            drawing = self._drawing[results[test].process]
            self._drew_before[test] = len(drawing)
            drawing += [test] * any(d.generator == generator for d in results[test].test.draws)

    def has(self, chain: Sequence[str]) -> bool:
        """Whether they ran in one process and in their order, and no other test moved them."""
        if not all(test in self._results for test in chain):
            return False
        ran = [self._results[test] for test in chain]
        if any(a.process != b.process or a.started_at > b.started_at for a, b in pairwise(ran)):
            return False
        start = self._drew_before[chain[0]] if _seeding(ran[0].test.draws, self._generator) else 0
        drawing = self._drawing[ran[0].process][start : self._drew_before[chain[-1]]]
        return set(chain).issuperset(drawing)


def _may_draw_at_import(diffs: Iterable[Diff]) -> bool:
    edited = (place for diff in diffs for edit in diff.edits for place in (*edit.old, *edit.new))
    places = (each for place in edited for each in place.walk(enter_functions=False))
    return any(
        _DRAWS.search(call) for p in places if p.runs_at_import for call in p.statement.calls
    )
