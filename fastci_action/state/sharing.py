"""Which tests must run together, in pytest's order, to end as they would in the whole suite."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

from fastci_action.evidence.model import Actor, Case
from fastci_action.execute.runner import Runner
from fastci_action.execute.transcript import Result
from fastci_action.select import Reason
from fastci_action.state.readers import Readers
from fastci_action.state.timeline import FILE, State, Timeline, Write, files_written
from fastci_action.survey import Survey

Selected = Mapping[str, Sequence[Reason]]


class Sharing:
    def __init__(self, cases: Sequence[Case], found: Survey) -> None:
        self._recordings, self._timeline = found.recordings, Timeline(cases, found.recordings)
        self._place, self._followed = self._timeline.place, set[tuple[str, State]]()
        evidence, revision = found.evidence, found.revision
        self._readers = Readers(evidence, revision) if evidence and revision else None

    def complete(self, selected: dict[str, list[Reason]]) -> frozenset[str]:
        """Adds the tests that those selected share state with. Returns all that share any."""
        if not self._readers:
            return frozenset(selected)
        for test, reason in [*self._bereft(), *self._readers_of_files(selected)]:
            selected.setdefault(test, [reason])
        running = {test: each for test, each in selected.items() if each[0].kind != "stuck"}
        for test, reason in self.predecessors(running).items():
            running[test] = selected[test] = [reason]
        bound: set[str] = set()
        for state in self._timeline.writes:
            if not state.is_cache and (
                writers := self._timeline.writers_of(state) & running.keys()
            ):
                together = writers.union(t for t in running if self._can_see(t, state, running))
                bound |= together if len(together) > 1 else set()
        return frozenset(bound)

    def predecessors(self, selected: Selected) -> dict[str, Reason]:
        """The other tests that left the state which these will find, when all of the suite runs."""
        found: dict[str, Reason] = {}
        for state, slots in self._timeline.writes.items() if self._readers else ():
            for writes in slots.values():
                for test, write in self._in_effect(writes, selected):
                    if write.test not in found and self._depends(test, write, state, selected):
                        text = f"it leaves {state} as {test} will find it"
                        found[write.test] = Reason("unsure", text)
        return found

    def _in_effect(self, writes: list[Write], selected: Selected) -> Iterator[tuple[str, Write]]:
        """For each selected test the last write before it, if that would be missed."""
        places, untouched = [each.place for each in writes], writes[0].left.before
        first_run = min((each.place for each in writes if each.test in selected), default=None)
        for test in selected:
            if not (count := bisect_left(places, self._place.get(test, 0))):
                continue
            write = writes[count - 1]
            is_clean = write.left.after == untouched and not write.left.name.startswith(FILE)
            is_needless = is_clean and (first_run is None or first_run > write.place)
            has_passed = self._recordings[write.test].outcome == "passed"
            if write.test not in selected and has_passed and not is_needless:
                yield test, write

    def _depends(self, test: str, write: Write, state: State, selected: Selected) -> bool:
        assert self._readers
        known = self._recordings.get(test)
        if known and Actor("fixture", write.left.fixture) in known.shared:
            return False  # it sets that fixture up itself
        if state.name.startswith(FILE):
            return test in self._readers_alone(state)
        if (state.path or state.is_cache) and not write.left.before:
            # What is only added to or filled in was there for it on the base, and did no harm.
            return not state.is_cache and self._readers.may_begin_to_read(state, selected[test])
        return self._can_see(test, state, selected)

    def _can_see(self, test: str, state: State, selected: Selected) -> bool:
        assert self._readers
        if test in self._readers.recorded(state):
            return True
        if test not in self._recordings and state.is_of_process:
            return True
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
        self, runner: Runner, selected: Selected, shrunk: Collection[str] = ()
    ) -> dict[str, Reason]:
        """The tests to run, or to run again, now that some have left other state than the base."""
        found: dict[str, Reason] = {}
        for culprit, state in sorted(set(self._departures(runner, shrunk)) - self._followed):
            self._followed.add((culprit, state))
            readers = self._readers_now(state, selected)
            followers = [t for t in self._after(culprit, readers) if self._can_run(t)]
            first = runner.results[culprit]
            if all(_came_after(first, runner.results.get(test)) for test in followers):
                continue
            reason = Reason("depends", f"it follows {culprit}, which now leaves {state} changed")
            found |= dict.fromkeys(followers, reason) | {culprit: reason}
            for test in self._timeline.writers_of(state) if not state.is_cache else ():
                if self._place[test] < self._place[culprit]:
                    found.setdefault(test, Reason("unsure", f"it changes {state} before {culprit}"))
        return self.predecessors({test: selected.get(test, ()) for test in found}) | found

    def _readers_now(self, state: State, selected: Selected) -> Collection[str]:
        if state.is_of_process or not self._readers:
            return self._place
        if state.name.startswith(FILE):  # it may have a new name in every run
            return self._readers.recorded(state)
        return {*self._readers.recorded(state), *selected}

    def _can_run(self, test: str) -> bool:
        return test not in self._recordings or self._recordings[test].outcome != "needs-gpu"

    def _departures(self, runner: Runner, shrunk: Collection[str]) -> Iterator[tuple[str, State]]:
        processes = defaultdict(list)
        for attempt in sorted(runner.attempts, key=lambda each: each.started_at):
            files = files_written(runner.footprints.of.get(Actor("test", attempt.test.id)))
            processes[attempt.process].append((attempt.test.id, attempt.test.leftovers + files))
        for process, tests in processes.items():
            for test, state in self._timeline.departures(tests, shrunk):
                if test in runner.results and runner.results[test].process == process:
                    yield test, state


def _came_after(first: Result, later: Result | None) -> bool:
    """One that ran with GPUs and one that ran without can never share a process."""
    if not later or later.simulated != first.simulated:
        return bool(later)
    return later.process == first.process and later.started_at > first.started_at
