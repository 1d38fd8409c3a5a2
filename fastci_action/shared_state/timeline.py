"""What the recorded tests left behind, in pytest's order, and where a run departs from that."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fastci_action.evidence.footprints import Footprint
from fastci_action.evidence.model import Case, Leftover, Recording

FILE, FIXTURE, PARAMETERS, _IMPORT = "<file> ", "<fixture> ", "<parameters> ", "<import> "
_NO_DATA = re.compile(
    r"^<|(^|/)\.(git|fastci|hypothesis|coverage|benchmarks|venv|inline|\w+_cache)"
)


class State(NamedTuple):
    """As a `Leftover` names it. A cache's name ends in `()`."""

    path: str
    name: str

    @property
    def is_cache(self) -> bool:
        return self.name.endswith("()")

    @property
    def is_of_process(self) -> bool:
        """Such as a variable or torch's default type, which code that is not traced can read."""
        return not self.path and not self.name.startswith((FILE, FIXTURE, PARAMETERS))

    def __str__(self) -> str:
        if self.name.startswith(FIXTURE):
            return f"the fixture {self.name.rpartition('::')[2]}"
        name = self.name.removeprefix(FILE).replace(PARAMETERS, "the parameters in ")
        return f"{name} in {self.path}" if self.path else name


class Write(NamedTuple):
    place: int  # of its test, in pytest's order
    test: str
    left: Leftover


Slot = tuple[State, int]


def files_written(footprint: Footprint | None) -> tuple[Leftover, ...]:
    paths = (path for path, how in footprint.lines if how == "wrote") if footprint else ()
    return tuple(Leftover("", FILE + path, 0, 0, 0) for path in paths if not _NO_DATA.search(path))


def _slot(left: Leftover) -> Slot:
    return State(left.path, left.name), left.slot


class Timeline:
    def __init__(
        self, cases: Sequence[Case], recordings: Mapping[str, Recording], resident: Container[str]
    ) -> None:
        """`resident` are the modules that pytest's process imported."""
        self._resident = resident
        self.place = {case.id: number for number, case in enumerate(cases)}
        self.writes: dict[State, dict[int, list[Write]]] = defaultdict(lambda: defaultdict(list))
        self._recordings = recordings
        self._writers: dict[State, set[str]] = {}
        self._values: set[tuple[State, int]] = set()
        for test, place in self.place.items():
            for left in self._left_by(test):
                state, slot = _slot(left)
                self.writes[state][slot].append(Write(place, test, left))
                self._writers.setdefault(state, set()).add(test)
                self._values.add((state, left.after))

    def _left_by(self, test: str) -> Sequence[Leftover]:
        return self._recordings[test].leftovers if test in self._recordings else ()

    def writers_of(self, state: State) -> set[str]:
        return self._writers.get(state, set())

    def departures(
        self, process: Iterable[tuple[str, Sequence[Leftover]]], reduced: Container[str]
    ) -> Iterator[tuple[str, State]]:
        """Where the tests of one process, in the order that they ran, left other than the base."""
        first: dict[Slot, int] = {}
        now: dict[Slot, int] = {}
        for test, leftovers in process:
            for left in leftovers:
                first.setdefault(_slot(left), left.before)
                now[_slot(left)] = left.after
            if test not in self.place:
                continue
            recorded = {_slot(left): left for left in self._left_by(test)}
            own_states = {state for state, _ in recorded}
            for left in leftovers:
                state = _state_of(left)
                is_sized = test in reduced and state in own_states  # its sizes are not the base's
                if not is_sized and self._is_news(test, left, recorded, first[_slot(left)]):
                    yield test, state
            for (state, slot), left in recorded.items() if test not in reduced else ():
                if left.fixture or state.is_cache or not (left.before or left.after):
                    continue
                untouched = self.writes[state][slot][0].left.before
                is_so = now.get((state, slot), untouched) == left.after
                if not is_so and not _has_same_step(left, leftovers):
                    yield test, state

    def _is_news(
        self, test: str, left: Leftover, recorded: Mapping[Slot, Leftover], first: int
    ) -> bool:
        (state, slot), place = _slot(left), self.place[test]
        writes = self.writes.get(state, {}).get(slot, [])
        if state.name.startswith(FILE):
            return (state, slot) not in recorded
        if left.fixture.startswith(_IMPORT):  # collection may have seen to it on the base
            is_collected = not writes and left.fixture.removeprefix(_IMPORT) in self._resident
            is_due = any(each.place <= place and each.left.after == left.after for each in writes)
            return not (is_collected or is_due or state.is_cache)
        if left.fixture:  # which test sets it up or tears it down depends on which run
            return all(each.left.after != left.after for each in writes)
        if state.is_cache and state in self.writes:  # which test fills an entry depends on the run
            is_filled_once = not any(each.left.before for each in writes)
            if is_filled_once or not (left.before or (state, slot) in recorded):
                is_known = (state, left.after) in self._values
                return not is_known and bool(left.before or writes)
        earlier = [each.left.after for each in writes if each.place <= place]
        if left.after == (earlier[-1] if earlier else writes[0].left.before if writes else first):
            return False
        return not _has_same_step(left, recorded.values())


def _has_same_step(left: Leftover, others: Iterable[Leftover]) -> bool:
    """A count or a log holds less if fewer tests came before, but should grow by the same."""
    state = _state_of(left)
    return bool(left.step) and any(e.step == left.step and _state_of(e) == state for e in others)


def _state_of(left: Leftover) -> State:
    return State(left.path, left.name)
