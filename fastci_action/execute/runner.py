"""Collects and runs tests, on simulated GPUs and, where those are in a test's way, without."""

import math
import time
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from threading import Event

import msgspec

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Case, PytestCov, Recording, Workload
from fastci_action.execute import needs_gpu
from fastci_action.execute.activity import Activity
from fastci_action.execute.cpu_fallback import Excuses
from fastci_action.execute.event_log import Result
from fastci_action.execute.events import Finished
from fastci_action.execute.progress import Progress, Silent
from fastci_action.execute.worker import Pytest, Request, Session, Tracing
from fastci_action.project.context import Project
from fastci_action.project.settings import LONGEST_TEST_SECONDS

_LEAST_LIMIT_SECONDS, _SLOWDOWN = 60, 10
_ADVICE = "Make `python -m pytest --collect-only` pass."
_GO_ON = ["--continue-on-collection-errors"]
_COLLECT = Request(waits=True, options=_GO_ON)
_NOTHING = Request(tests=())


class Runner:
    """Gathers what all its pytest runs show, also when it is interrupted."""

    def __init__(self, project: Project, progress: Progress, is_recording: bool = False) -> None:
        self.recordings: Mapping[str, Recording] = {}  # what is known of the tests so far
        self.time_limit = project.settings.test_timeout  # for every test, if there is one
        self.changed_tests: Container[str] = ()  # the recording says little of how they run now
        self.mode: bool | None = None  # whether every test is simulated, if not as recorded
        self.also_collected: Collection[str] | None = ()  # files, besides the tests'; None for all
        self.deadline = math.inf  # on the monotonic clock: no test starts after it
        self.fail_fast = False
        self.tolerated: Container[str] = ()  # failures that do not stop it
        self.variables: Mapping[str, str] = {}  # for pytest
        self.options: Sequence[str] = ()  # likewise
        self.tracing = Tracing("evidence" if is_recording else "lines")
        self.hastens = project.settings.hasten
        self.shuffles = False
        self.footprints = Footprints()
        self.startup_seconds = 0.0
        self.uses_xdist = False
        self.pytest_cov: PytestCov | None = None
        self.stateful_files: set[str] = set()  # of tests, whose import changes shared state
        self.cases: list[Case] = []  # as last collected in full
        self.skipped_files: set[str] = set()  # likewise
        self.results: dict[str, Result] = {}  # final ones
        self.attempts: list[Result] = []
        self.errors: list[str] = []  # each fails the run
        self._project, self._progress, self._is_recording = project, progress, is_recording
        self._simulates = bool(project.suite.simulated_gpus)
        self.may_fall_back = self._simulates and project.settings.cluster == "auto"
        self._doubtful: dict[str, Result] = {}  # until they have been tried the other way
        self._waiting: dict[bool, Pytest] = {}  # by whether it simulates
        self._judged: set[str] = set()  # broken files: an error already, or fine the other way
        self._stop: Event | None = None
        self._limits: dict[str, float] = {}

    def trial(self) -> "Runner":
        """One with no deadline, whose runs are neither shown nor evidence."""
        other = Runner(self._project, Silent())
        other.recordings, other.tracing = self.recordings, self.tracing
        other.changed_tests, other.also_collected = self.changed_tests, self.also_collected
        return other

    def apart(self, stop: Event | None = None) -> "Runner":
        """One with no deadline and results of its own, whose work counts as this one's."""
        other = self.trial()
        other._progress, other.footprints = self._progress, self.footprints
        other.attempts, other._stop = self.attempts, stop
        return other

    @property
    def failures(self) -> list[str]:
        return [test for test, each in list(self.results.items()) if each.outcome == "failed"]

    @property
    def has_failed_fast(self) -> bool:
        return self.fail_fast and any(test not in self.tolerated for test in self.failures)

    @property
    def must_stop(self) -> bool:
        is_told = bool(self._stop and self._stop.is_set())
        is_late = time.monotonic() > self.deadline and bool(self.attempts)  # one always runs
        return is_late or is_told or self.has_failed_fast

    def collect(self, expect_cpu_only: bool, has_spare_core: bool = False) -> list[Case]:
        """pytest then waits to `run` some of them, or to be dismissed."""
        if self.may_fall_back and expect_cpu_only and has_spare_core:
            self._waiting[False] = self._start(self._completed(_COLLECT), simulated=False)
        sessions = [self._pytest(_COLLECT, self._simulates)]
        first = sessions[0].transcript
        may_hide_tests = (
            expect_cpu_only or first.skipped_files or first.broken or sessions[0].problem
        )
        if self.may_fall_back and may_hide_tests:
            sessions.append(self._pytest(_COLLECT, simulated=False))
        self._take_cases(sessions)
        return self.cases

    def dismiss(self) -> None:
        for pytest in self._waiting.values():  # so that they end at the same time
            pytest.ask(self._completed(_NOTHING))
        for simulated in list(self._waiting):
            self._pytest(_NOTHING, simulated)

    def run_all(self) -> None:
        """Saves the separate collection that `run` needs."""
        request = Request(deadline=self.deadline, fail_fast=self.fail_fast)
        first = self._run(request, self._simulates, is_whole_suite=True)
        if self.may_fall_back and first.transcript.broken:
            # pytest ran nothing. Is that the simulation's doing?
            self._take_cases([first, self._pytest(_COLLECT, simulated=False)])
            if self.errors:
                self.dismiss()
                return
            first = self._run(replace(request, options=_GO_ON), simulated=True, is_whole_suite=True)
        sessions, seen = [first], first.transcript
        if self.may_fall_back and (
            self._doubtful or seen.has_torch or seen.broken or first.problem
        ):
            left_out = [test for test in seen.cases if test not in self._doubtful]
            sessions.append(self._run(Request(left_out=left_out, options=_GO_ON), simulated=False))
        self._settle()
        self._take_cases(sessions)

    def run(
        self, cases: Sequence[Case], workloads: Mapping[str, Workload], afresh: bool = False
    ) -> None:
        """Unless `afresh`, each test starts where it ran when it was recorded."""
        groups: dict[bool, list[Case]] = {}
        for case in cases:
            groups.setdefault(self.is_simulated(case, afresh), []).append(case)
            self.results.pop(case.id, None)
        for number, (simulated, group) in enumerate(groups.items()):
            if number and self.must_stop:
                break
            session = self._run_group(group, workloads, simulated)
            broken = (
                each for each in session.transcript.broken.items() if each[0] not in self._judged
            )
            problems = [session.problem, *map(_does_not_collect, broken)]
            self.errors += [each for each in problems if each and each not in self.errors]
            if doubtful := [case for case in group if case.id in self._doubtful]:
                self._run(self._request(doubtful, {}), not simulated)
            self._settle()
            self._account_for(group, session)

    def is_simulated(self, case: Case, afresh: bool = False) -> bool:
        if self.mode is not None:
            return self.mode
        known = None if afresh or case.id in self.changed_tests else self.recordings.get(case.id)
        was_on_cpu = known and known.outcome not in (None, "failed") and not known.simulated
        return self._simulates and not (self.may_fall_back and (case.is_cpu_only or was_on_cpu))

    def time_limit_of(self, test: str) -> float:
        """Run with fewer others, it may have to do what the slowest of them did for all."""
        if self.time_limit or test not in self.recordings or test in self.changed_tests:
            return self.time_limit or LONGEST_TEST_SECONDS
        if test not in self._limits:
            slowest = self._limits[""] = self._limits.get("") or max(
                each.seconds for each in self.recordings.values()
            )
            known = self.recordings[test]
            limit = _LEAST_LIMIT_SECONDS + _SLOWDOWN * known.seconds + 2 * slowest
            is_whole = known.outcome == "passed"
            self._limits[test] = limit if is_whole else max(limit, LONGEST_TEST_SECONDS)
        return self._limits[test]

    def _request(self, cases: Collection[Case], workloads: Mapping[str, Workload]) -> Request:
        reduced = {case.id: workloads[case.id] for case in cases if case.id in workloads}
        others = self.also_collected
        files = None if others is None else sorted({case.path for case in cases}.union(others))
        return Request([case.id for case in cases], files, workloads=reduced, options=_GO_ON)

    def _run_group(
        self, cases: Sequence[Case], workloads: Mapping[str, Workload], simulated: bool
    ) -> Session:
        request = self._request(cases, workloads)
        request = replace(request, deadline=self.deadline, fail_fast=self.fail_fast)
        was_waiting = simulated in self._waiting
        session = self._run(request, simulated)
        seen = session.transcript
        there = {test.partition("[")[0] for test in seen.cases}
        is_short = any(case.id.partition("[")[0] not in there for case in cases)
        is_explained = was_waiting or seen.broken or seen.skipped_files or session.problem
        if is_short and not is_explained and request.files is not None:
            # A plugin such as pytest-split chooses among whichever tests were collected.
            self.also_collected = None
            session = self._run(
                replace(request, files=None, left_out=[*session.results]), simulated
            )
        return session

    def _account_for(self, cases: Sequence[Case], session: Session) -> None:
        """Tests whose file skipped itself, or whose parameters have other ids in every run."""
        for case in (case for case in cases if case.id not in self.results):
            function = case.id.partition("[")[0]
            if function.partition("::")[0] in session.transcript.skipped_files:
                skip = Finished(case.id, "skipped", 0, message="its file skips itself")
                self.results[case.id] = Result(skip, Activity.of(()), simulated=False)
            elif case.id not in session.transcript.cases:
                others = (t for t in session.results if t.partition("[")[0] == function)
                found = [self.results[test] for test in others if test in self.results]
                if found and not self._is_recording:
                    self.results[case.id] = max(found, key=lambda each: each.outcome == "failed")

    def _run(self, request: Request, simulated: bool, is_whole_suite: bool = False) -> Session:
        """Starts pytest again after a test that took it down."""
        first = session = self._pytest(request, simulated, is_whole_suite)
        problem = first.problem
        while session.was_cut_short and not session.was_interrupted:
            request = replace(request, left_out=[*request.left_out, *session.results])
            wanted = first.transcript.cases if request.tests is None else request.tests
            if set(wanted) <= set(request.left_out):
                break
            session = self._pytest(request, simulated)
            problem = problem or session.problem
        return replace(first, problem=problem)

    def _completed(self, request: Request) -> Request:
        settings = self._project.settings
        knobs = (settings.knobs, settings.pinned_knobs) if self._is_recording else None
        return replace(
            request,
            find_knobs=knobs,
            commands=settings.commands,
            variables=self.variables,
            tracing=self.tracing,
            hastens=self.hastens,
            shuffles=self.shuffles,
            options=[*request.options, *self.options],
        )

    def _start(self, request: Request, simulated: bool) -> Pytest:
        pytest = Pytest(self._project, request, simulated, self.footprints)
        return self._project.enter_context(pytest)

    def _pytest(self, request: Request, simulated: bool, is_whole_suite: bool = False) -> Session:
        request = self._completed(request)
        if pytest := self._waiting.pop(simulated, None):
            pytest.ask(request)
        else:
            pytest = self._start(request, simulated)
        session = pytest.wait(self._progress.finished, self.time_limit_of, self._stop)
        if session.is_waiting:
            self._waiting[simulated] = pytest
        if is_whole_suite and not session.transcript.broken:
            self.cases = list(session.transcript.cases.values())
        self.stateful_files |= session.transcript.stateful_files
        self.pytest_cov = session.transcript.pytest_cov or self.pytest_cov
        if session.results:
            self.startup_seconds = max(self.startup_seconds, session.transcript.startup_seconds)
            self.uses_xdist |= session.transcript.uses_xdist
        for result in session.results.values():
            self._take(result)
        if session.was_interrupted and not (self._stop and self._stop.is_set()):
            raise KeyboardInterrupt
        return session

    def _take(self, result: Result) -> None:
        test, excuses = result.test.id, Excuses(self.recordings)
        self.attempts.append(result)
        if first := self._doubtful.pop(test, None):
            self.results[test] = excuses.of_both(first, result)
        elif self.may_fall_back and self.mode is None and excuses.is_doubtful(result):
            self._doubtful[test] = result
        else:
            self.results[test] = excuses.of_one(result)

    def _settle(self) -> None:
        excuses = Excuses(self.recordings)
        self.results |= {t: excuses.of_one(each) for t, each in self._doubtful.items()}
        self._doubtful.clear()

    def _take_cases(self, sessions: Sequence[Session]) -> None:
        """One that sees GPUs comes first. Without them, a file for GPUs need not collect."""
        first, last = sessions[0], sessions[-1]
        is_limited = (
            len(sessions) > 1 and not last.problem and needs_gpu.stops_collection(first.problem)
        )
        if first.problem and not is_limited:
            title, _, output = first.problem.partition("\n")
            advice = "" if first.transcript.cases else f" {_ADVICE}"
            self.errors.append(f"{title}{advice}\n{output}")
        usable = [each.transcript for each in sessions if each.transcript.cases or not each.problem]
        ran_on_cpu = {
            each.case.path
            for each in self.recordings.values()
            if each.passes_on_cpu or (each.outcome == "passed" and not each.simulated)
        }
        for name, output in {n: out for each in usable for n, out in each.broken.items()}.items():
            with_gpus = first.transcript.broken.get(name)
            if all(name in each.broken for each in usable) or (
                not needs_gpu.stops_collection(with_gpus) if with_gpus else name in ran_on_cpu
            ):
                self.errors.append(_does_not_collect((name, output)))
        self._judged = {name for each in usable for name in each.broken}
        self.skipped_files = set.intersection(*(each.transcript.skipped_files for each in sessions))
        cases = dict(sessions[0].transcript.cases)
        for session in sessions[1:]:
            for case in session.transcript.cases.values():
                cases.setdefault(case.id, msgspec.structs.replace(case, is_cpu_only=True))
        self.cases = list(cases.values())


def _does_not_collect(broken: tuple[str, str]) -> str:
    name, output = broken
    return f"pytest cannot collect {name or 'the suite'}. {_ADVICE}\n{output}"
