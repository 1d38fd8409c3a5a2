"""Reads one pytest run's logs as they grow."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

import cluster_model
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Actor, Case, Function, PytestCov
from fastci_action.execute import events
from fastci_action.execute.activity import Activity
from fastci_action.source.lines import lines_of

_SESSION = Actor("session")
_STRANDED_SECONDS = 30


class EventLog:
    def __init__(self, logs: Path) -> None:
        self.cases: dict[str, Case] = {}
        self.broken: dict[str, str] = {}
        self.finished: dict[str, events.Finished] = {}
        self.first_failures: dict[str, events.Finished] = {}  # also of unfinished tests
        self.started_at: dict[str, float] = {}
        self.has_collected = self.has_ended = self.was_stopped = self.uses_xdist = False
        self.startup_seconds = 0.0
        # Whether pytest may collect other tests where it sees no GPU.
        self.has_torch = False
        self.skipped_files: set[str] = set()
        self.stateful_files: set[str] = set()
        self.pytest_cov: PytestCov | None = None
        self.process_of: dict[str, str] = {}  # by test
        self._logs, self._footprints = logs, Footprints()
        self._own_lines: list[tuple[Actor, dict[str, list[int]]]] = []
        self._collectors: set[str] = set()
        self._readers: dict[str, events.LogReader] = {}
        self._started: dict[str, list[events.Started]] = defaultdict(list)
        self._parts: dict[str, list[events.Finished]] = defaultdict(list)  # from each rank
        self._served: dict[Path, list[Actor]] = defaultdict(list)
        self._last_news = self._began = time.monotonic()

    @property
    def unfinished(self) -> list[events.Started]:
        latest = {started[-1].id: started[-1] for started in self._started.values()}
        return [each for each in latest.values() if each.id not in self.finished]

    @property
    def has_stranded_ranks(self) -> bool:
        """A test has failed on one rank, and the others may be stuck in a collective."""
        is_quiet = time.monotonic() - self._last_news > _STRANDED_SECONDS
        return is_quiet and any(test in self.first_failures for test in self._parts)

    def overdue(self, limit_of: Callable[[str], float]) -> float | None:
        """The limit that a test has run past, or that pytest has been silent for."""
        running = [(each.at, limit_of(each.id)) for each in self.unfinished]
        limits = running or [(self._last_news, limit_of(""))]
        return next((limit for since, limit in limits if time.monotonic() - since >= limit), None)

    def read(self) -> Iterator[events.Finished]:
        for log in self._logs.glob("*.jsonl"):
            reader = self._readers.setdefault(log.stem, events.LogReader(log))
            for record in reader.new_records():
                self._last_news = time.monotonic()
                self._take(log.stem, record)
                if isinstance(record, events.Finished) and record.id not in self._parts:
                    yield self.finished[record.id]

    def _take(self, session: str, record: events.Record) -> None:
        match record:
            case events.Work():
                self._attribute(record, record.actor)
                self._note_own(record)
            case events.Started():
                self._started[session].append(record)
                self.started_at.setdefault(record.id, record.at)
                self.process_of[record.id] = session if record.ranks == 1 else str(self._began)
            case events.Finished():
                self._parts[record.id].append(record)
                if len(self._parts[record.id]) == self._started[session][-1].ranks:
                    earlier = filter(None, [self.finished.get(record.id)])
                    self.finished[record.id] = _merged([*earlier, *self._parts.pop(record.id)])
            case events.Failing():
                self.first_failures.setdefault(record.test.id, record.test)
            case events.Stopped():
                self.was_stopped = True
            case events.Served():
                for child in record.children:
                    actors = self._served[self._logs / session / child]
                    self._footprints.of[record.actor].children += not actors
                    # Between two tests the session has its turn, and asks nothing of a worker.
                    if record.actor != _SESSION or not actors:
                        actors.append(record.actor)
            case events.Collected():
                self.cases.update((case.id, case) for case in record.cases)
                self._collectors.add(session)
                self.has_collected = len(self._collectors) >= record.ranks
                self.startup_seconds = time.monotonic() - self._began
                self.pytest_cov = record.pytest_cov
                self.has_torch |= record.has_torch
            case events.Stateful():
                self.stateful_files.add(record.path)
            case events.Broken():
                self.broken[record.id] = record.output
            case events.Skipped():
                self.skipped_files.add(record.id)
            case events.Ended():
                self.has_ended = True
                self.has_torch |= record.has_torch
                self.uses_xdist |= record.uses_xdist

    def read_children(self) -> None:
        for log, actors in self._served.items():
            for work in events.LogReader(log).new_records():
                if isinstance(work, events.Work):
                    for actor in [work.actor] if work.actor.kind == "import" else set(actors):
                        self._attribute(work, actor)
                    if ".." in log.parts:  # a leader's own, from before it became one
                        self._note_own(work)
        for actor, ran in self._own_lines if self.pytest_cov else ():
            for path, numbers in ran.items():
                self._footprints.of[actor].lines[path, "ran-in-pytest"] |= lines_of(numbers)

    def take_footprints(self) -> Footprints:
        """Those since it was last asked."""
        taken, self._footprints = self._footprints, Footprints()
        return taken

    def _note_own(self, work: events.Work) -> None:
        """Of pytest's own process."""
        self._own_lines.append((work.actor, work.ran))
        self._footprints.resident.update(path for how, path, _ in work.facts if how == "loaded")

    def _attribute(self, work: events.Work, actor: Actor) -> None:
        for path, numbers in work.ran.items():
            self._footprints.add_lines(actor, path, numbers)
        for path, line, caller_path, caller_line, context in work.calls:
            callee, caller = Function(path, line), Function(caller_path, caller_line)
            self._footprints.add_call(actor, callee, caller, context)
        for fact in work.facts:
            self._footprints.add_fact(actor, *fact)

    def activities(self, events: Iterable[cluster_model.Event], root: Path) -> dict[str, Activity]:
        """By the test that was running at the time, which is "" before the first."""
        by_test = defaultdict(list)
        for event in events:
            started = self._started.get(event.session, [])
            place = bisect_right(started, event.at, key=lambda each: each.at)
            by_test[started[place - 1].id if place else ""].append(event)
        passed = {test for test, each in self.finished.items() if each.outcome != "failed"}
        return {
            test: Activity.of(each, has_failed=bool(test) and test not in passed, root=root)
            for test, each in by_test.items()
        }


def _merged(ranks: list[events.Finished]) -> events.Finished:
    """The worst outcome, in the words of a rank that was not merely stopped."""

    def telling(rank: events.Finished) -> tuple[bool, ...]:
        failed = rank.outcome == "failed"
        return failed, failed and "DistBackendError" not in rank.message, rank.outcome == "passed"

    if len(ranks) == 1:
        return ranks[0]
    return replace(
        max(ranks, key=telling),
        seconds=max(rank.seconds for rank in ranks),
        peak_gpu_bytes=max(rank.peak_gpu_bytes for rank in ranks),
        is_traced=all(rank.is_traced for rank in ranks),
        has_strayed=any(rank.has_strayed for rank in ranks),
        is_watched=all(rank.is_watched for rank in ranks),
        leftovers=tuple(each for rank in ranks for each in rank.leftovers),
        watch_seconds=max(rank.watch_seconds for rank in ranks),
        draws=tuple(each for rank in ranks for each in rank.draws),
        fixtures=tuple(sorted({fixture for rank in ranks for fixture in rank.fixtures})),
    )
