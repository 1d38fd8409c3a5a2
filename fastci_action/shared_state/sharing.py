"""Which tests must run together, in pytest's order, to end as they would in the whole suite."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import Actor, Case
from fastci_action.execute.results import Result, Results
from fastci_action.select import Reason
from fastci_action.select.model import Cause
from fastci_action.shared_state.generators import Generators
from fastci_action.shared_state.readers import StateReaders
from fastci_action.shared_state.timeline import (
    FILE,
    PARAMETERS,
    State,
    Timeline,
    Write,
    files_written,
)

_MOST_WRITERS = 8

Selected = Mapping[str, Sequence[Reason]]


class Sharing:
    def __init__(self, cases: Sequence[Case], analysis: ChangeAnalysis) -> None:
        resident = analysis.evidence.snapshot.resident if analysis.evidence else ()
        self._recordings = analysis.recordings
        self._timeline = Timeline(cases, analysis.recordings, resident)
        self._place, self._followed = self._timeline.place, set[tuple[str, State]]()
        self._generators, self._diffs = Generators(self._place, self._recordings), analysis.diffs
        self._sought: set[Cause] = set()
        self._culprits: dict[str, Reason] = {}  # those that have left other state than the base
        self._preparing: set[str] = set()  # those that run only for what they leave
        self._readers = StateReaders(analysis.graph) if analysis.graph else None

    def complete(self, selected: dict[str, list[Reason]], is_collected: bool) -> frozenset[str]:
        """Adds the tests that those selected share state with. Returns all that share any."""
        if not self._readers:
            return frozenset(selected)
        chained = self._generators.before_run(self._diffs.values())
        bereft = self._bereft() if is_collected else ()  # a broken file's tests are not gone
        for test, reason in [*bereft, *self._readers_of_files(selected), *chained.items()]:
            selected.setdefault(test, [reason])
        running = {test: each for test, each in selected.items() if each[0].kind != "stuck"}
        bound = set(chained)
        for writer, (test, state) in self._needs(running).items():
            if writer not in selected:
                running[writer] = selected[writer] = [_leaves(state, test)]
                self._preparing.add(writer)
            bound |= {writer, test}
        for state in self._timeline.writes:
            if not state.is_cache and (
                writers := self._timeline.writers_of(state) & running.keys()
            ):
                seeing = (test for test in running if self._can_see(test, state, running))
                readers = {t for t in seeing if not self._is_independent(t, state, running)}
                bound |= writers | readers if readers and len(writers | readers) > 1 else set()
        return frozenset(bound)

    def predecessors(self, selected: Selected) -> dict[str, Reason]:
        """The other tests that left the state which these will find, when all of the suite runs."""
        needs = self._needs(selected).items()
        return {
            writer: _leaves(state, test)
            for writer, (test, state) in needs
            if writer not in selected
        }

    def _needs(self, selected: Selected) -> dict[str, tuple[str, State]]:
        """For each test that leaves something for a selected one: which one, and what."""
        found: dict[str, tuple[str, State]] = {}
        slots = [
            (state, writes, selected if any(each.left.before for each in writes) else minding)
            for state, by_slot in (self._timeline.writes.items() if self._readers else ())
            for minding in [self._minding_entries(state, selected)]
            for writes in by_slot.values()
        ]
        while slots:
            running, count = {*selected, *found}, len(found)
            for state, writes, among in slots:
                for test, write in self._in_effect(writes, running, among):
                    if write.test not in found and self._depends(test, write, state, selected):
                        found[write.test] = test, state
            # One that is added may have to be cleaned up after.
            added = set(list(found)[count:]) - running
            slots = [each for each in slots if any(write.test in added for write in each[1])]
        return found

    def _minding_entries(self, state: State, selected: Selected) -> Iterable[str]:
        """What is only added to a cache or a log of the project's matters to few."""
        is_log = len(self._timeline.writers_of(state)) > _MOST_WRITERS
        if not (state.path and (state.is_cache or is_log)):
            return selected
        return [test for test in selected if self._minds_entries(state, selected[test])]

    def _minds_entries(self, state: State, reasons: Sequence[Reason]) -> bool:
        """Many tests add to a cache or a log, and none of them minds the entries of the others."""
        assert self._readers
        if self._readers.is_named_around(state, reasons):
            return True
        return not state.is_cache and self._readers.may_begin_to_read(state, reasons)

    def _in_effect(
        self, writes: list[Write], running: Container[str], among: Iterable[str]
    ) -> Iterator[tuple[str, Write]]:
        """For each of these selected tests the last write before it, if that would be missed."""
        places, untouched = [each.place for each in writes], writes[0].left.before
        first_run = min((each.place for each in writes if each.test in running), default=None)
        for test in among:
            if not (count := bisect_left(places, self._place.get(test, 0))):
                continue
            write = writes[count - 1]
            is_clean = write.left.after == untouched and not write.left.name.startswith(FILE)
            is_needless = is_clean and (first_run is None or first_run > write.place)
            if self._can_run(write.test) and not is_needless:
                yield test, write

    def _depends(self, test: str, write: Write, state: State, selected: Selected) -> bool:
        assert self._readers
        known = self._recordings.get(test)
        if known and Actor("fixture", write.left.fixture) in known.shared:
            return False  # it sets that fixture up itself
        if state.name.startswith(FILE):
            return test in self._readers_alone(state)
        if self._is_independent(test, state, selected):
            return False
        own = (each for each in known.leftovers if each.before) if known else ()
        if (state, write.left.slot) in ((State(e.path, e.name), e.slot) for e in own):
            return not state.is_cache  # it puts that back, or goes on from there
        reasons, writers = selected[test], self._timeline.writers_of(state)
        is_log = test in writers or len(writers) > _MOST_WRITERS
        if write.left.before or state.is_of_process or not (state.is_cache or is_log):
            # A write of what happens to be there already would not show.
            return self._can_see(test, state, selected) or test in self._readers.writing(state)
        return self._minds_entries(state, reasons)

    def _is_independent(self, test: str, state: State, selected: Selected) -> bool:
        """Unless the change is to the code that sets it."""
        assert self._readers
        is_own = self._readers.sets_for_itself(test, state)
        return is_own and not self._readers.is_named_around(state, selected[test])

    def _can_see(self, test: str, state: State, selected: Selected) -> bool:
        assert self._readers
        if test in self._readers.recorded(state):
            return True
        if test not in self._recordings:
            return not state.name.startswith((FILE, PARAMETERS))
        return self._readers.may_begin_to_read(state, selected.get(test, ()))

    def _readers_alone(self, state: State) -> set[str]:
        assert self._readers
        return set(self._readers.recorded(state)) - self._timeline.writers_of(state)

    def _readers_of_files(self, selected: Selected) -> Iterator[tuple[str, Reason]]:
        """Nothing is known of what a selected test will write there now."""
        for state in (each for each in self._timeline.writes if each.name.startswith(FILE)):
            if writers := self._timeline.writers_of(state) & selected.keys():
                first = min(writers, key=self._place.__getitem__)
                for test in self._after(first, self._readers_alone(state)):
                    yield test, Reason("depends", f"reads {state}, which {first} writes")

    def _bereft(self) -> Iterator[tuple[str, Reason]]:
        """Those that followed a test that is gone, and could see what it left."""
        assert self._readers
        recorded = list(self._recordings)
        for place, gone in ((n, t) for n, t in enumerate(recorded) if t not in self._place):
            for state in {State(each.path, each.name) for each in self._recordings[gone].leftovers}:
                readers = () if state.is_cache else self._readers.recorded(state)
                for test in (t for t in recorded[place:] if t in readers and t in self._place):
                    yield test, Reason("unsure", f"{gone} is gone, which changed {state} before it")

    def _after(self, first: str, tests: Container[str]) -> list[str]:
        later = list(self._place)[self._place[first] + 1 :]
        return [test for test in later if test in tests]

    def follow_up(
        self, results: Results, selected: Selected, reduced: Collection[str] = ()
    ) -> dict[str, Reason]:
        """The tests to run, or to run again, now that some have left other state than the base."""
        found: dict[str, Reason] = {}
        for culprit, state in sorted(set(self._departures(results, reduced)) - self._followed):
            self._followed.add((culprit, state))
            if culprit in self._preparing:
                continue  # the change does not reach it, and it ran without its own predecessors
            followers = self._after(culprit, self._readers_now(state, selected, results))
            followers = list(filter(self._can_run, followers))
            self._preparing.difference_update(followers)
            first = results.of[culprit]
            reason = Reason("depends", f"it follows {culprit}, which now leaves {state} changed")
            if state.name.startswith(FILE):  # it is still there, so the culprit need not run again
                ended, done = first.started_at + first.test.seconds, results.of
                early = (t for t in followers if t not in done or done[t].started_at < ended)
                found |= dict.fromkeys(early, reason)
                continue
            self._culprits.setdefault(culprit, reason)
            missing = {test for test in followers if not _came_after(first, results.of.get(test))}
            if not missing:
                continue
            writers = self._timeline.writers_of(state)
            found |= {test: reason for test in followers if test in missing or test in writers}
            found[culprit] = reason
            for test in writers if not state.is_cache else ():
                if self._place[test] < self._place[culprit]:
                    found.setdefault(test, Reason("unsure", f"it changes {state} before {culprit}"))
        # One may pass on what it has from an earlier one.
        last = max(map(self._place.__getitem__, found), default=0)
        found = {t: each for t, each in self._culprits.items() if self._place[t] < last} | found
        chained = self._generators.follow_up(results.of, {*reduced, *self._preparing})
        found = {test: reason for test, reason in chained.items() if self._can_run(test)} | found
        affected = {test for test, reason in found.items() if reason.kind == "depends"}
        found = dict(self._for_edits_not_reached(results, selected)) | found
        found = self.predecessors({test: selected.get(test, ()) for test in found}) | found
        self._preparing |= found.keys() - affected - selected.keys()
        return found

    def _for_edits_not_reached(
        self, results: Results, selected: Selected
    ) -> Iterator[tuple[str, Reason]]:
        """A test may have come to a line only because of what others had left, such as a cache."""
        ran: dict[str, int] = defaultdict(int)
        for footprint in results.footprints.of.values():
            for path, lines in footprint.ran.items():
                ran[path] |= lines
        passed = (t for t in self._place if t in results.of and t in selected)
        for test in (each for each in passed if results.of[each].outcome == "passed"):
            for cause in (r.cause for r in selected[test] if r.kind == "runs" and r.cause):
                edit = cause.edit
                if cause in self._sought or not edit or not edit.new or not edit.place.function:
                    continue
                self._sought.add(cause)
                if any(ran[cause.path] & each.statement.lines for each in edit.new):
                    continue
                earlier = list(self._place)[: self._place[test]]
                needed = [
                    t for t in earlier if t in self._recordings and self._recordings[t].leftovers
                ]
                if not all(_came_after(results.of.get(t), results.of[test]) for t in needed):
                    reason = Reason("unsure", f"without it, {test} does not reach {cause}")
                    yield from ((each, reason) for each in (*needed, test))

    def _readers_now(self, state: State, selected: Selected, results: Results) -> Collection[str]:
        if state.is_of_process or not self._readers:
            return self._place
        if state.name.startswith(FILE):  # it may have a new name in every run
            write = state.name.removeprefix(FILE), "wrote"
            writers = (a.name for a, each in results.footprints.of.items() if write in each.lines)
            return {*self._readers.recorded(state), *writers}
        return {*self._readers.recorded(state), *selected}

    def _can_run(self, test: str) -> bool:
        return test not in self._recordings or self._recordings[test].outcome != "needs-gpu"

    def _departures(
        self, results: Results, reduced: Collection[str]
    ) -> Iterator[tuple[str, State]]:
        processes = defaultdict(list)
        for attempt in sorted(results.attempts, key=lambda each: each.started_at):
            files = files_written(results.footprints.of.get(Actor("test", attempt.test.id)))
            processes[attempt.process].append((attempt.test.id, attempt.test.leftovers + files))
        for process, tests in processes.items():
            for test, state in self._timeline.departures(tests, reduced):
                if test in results.of and results.of[test].process == process:
                    yield test, state


def _leaves(state: State, test: str) -> Reason:
    return Reason("unsure", f"it leaves {state} as {test} will find it")


def _came_after(first: Result | None, later: Result | None) -> bool:
    if not first or not later:
        return False
    if later.simulated != first.simulated:  # they can never share a process
        return True
    return later.process == first.process and later.started_at > first.started_at
