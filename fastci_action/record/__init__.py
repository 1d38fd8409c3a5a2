"""Runs at full size what the evidence no longer vouches for, and stores the new evidence."""

import math
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from msgspec.structs import replace

from fastci_action.change import current_cases, no_tests, survey
from fastci_action.confirm import without_gpus
from fastci_action.confirm.retry import confirm
from fastci_action.errors import UserError
from fastci_action.evidence.footprints import COMPILER, Footprints
from fastci_action.evidence.model import (
    AS_SCRIPT,
    Actor,
    Calibration,
    Case,
    Evidence,
    History,
    Recording,
)
from fastci_action.evidence.store import make_folder
from fastci_action.evidence.update import add_earlier
from fastci_action.execute.event_log import Result
from fastci_action.execute.needs_gpu import found_no_gpu
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.plan import prepare, reductions
from fastci_action.project.context import Project
from fastci_action.record import saving
from fastci_action.record.calibration import calibrate
from fastci_action.record.pace import measure_pace
from fastci_action.record.parts import Manifest, Part
from fastci_action.record.sources import Reading
from fastci_action.report import coverage_floor
from fastci_action.report.model import Floor
from fastci_action.report.wording import plural
from fastci_action.select import Reason, add_predecessors, select
from fastci_action.shards.model import Shard, Share
from fastci_action.shards.splitting import UNKNOWN_SECONDS, Work, share_of
from fastci_action.shared_state import Sharing, files_written
from fastci_action.source.lines import lines_of
from fastci_action.support.redaction import redacted

PENDING = "the recording stopped before it ran"


@dataclass(frozen=True)
class Recorded:
    tests: Mapping[str, Recording]
    results: Mapping[str, Result]  # of those that ran this time
    calibrations: Mapping[str, Calibration]
    calibration_seconds: float
    escaped: set[str]
    errors: list[str]


def record(
    project: Project, progress: Progress, full: bool = False, budget: float = math.inf
) -> Recorded:
    session = _Session(project, progress, full, budget)
    if problem := project.store.problem:
        project.notes.append(f"{problem}. It was moved to {project.store.set_aside().name}.")
    runner, found = session.runner, session.found
    reading = project.enter_context(Reading(project, found.evidence))

    def save(is_partial: bool) -> Mapping[str, Recording]:
        tests, calibrations = session.tests_after(runner.results)
        if found.evidence and not session.starts_again:
            superseded = found.superseded_by(runner.results, session.cases)
            add_earlier(runner.footprints, found.evidence, found.diffs, superseded)
        evidence = session.evidence(reading, runner.footprints, tests, calibrations, is_partial)
        saving.save(project, project.store, reading, evidence)
        return tests

    try:
        if session.starts_again:
            with progress.stage("Recording every test"):
                runner.run_all()
        else:
            session.run(session.plan().cases)
        session.run_without_gpus(reading.sources)
        session.time_a_sample()
    except KeyboardInterrupt:
        if runner.results:
            save(is_partial=True)
        raise
    session.check()
    with progress.stage("Saving the evidence"):
        tests = save(is_partial=bool(runner.errors))
    if not (runner.errors or runner.failures) and budget == math.inf:
        runner.errors += _below_floor(project)
    escaped = session.escapes()
    project.store.add_history(session.runs(escaped))
    recorded = session.calibrated(tests, escaped)
    project.store.set_calibrations(recorded.calibrations)
    return recorded


def _below_floor(project: Project) -> list[str]:
    evidence = project.store.evidence()
    assert evidence
    options = evidence.snapshot.pytest_cov
    floor = coverage_floor.floor_of(project, options, Footprints(), evidence, {}, ())
    return coverage_floor.shortfall(floor)


def work_to_record(project: Project, progress: Progress, full: bool) -> Work:
    session = _Session(project, progress, full, math.inf)
    work = session.plan()
    session.runner.dismiss()
    return work


def record_shard(
    project: Project,
    progress: Progress,
    shard: Shard | Share,
    folder: Path,
    full: bool = False,
    budget: float = math.inf,
) -> Recorded:
    """Writes a part to `folder`, and only reads the store, which other shards may share."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"a part needs a new or empty folder, which {folder} is not")
    session = _Session(project, progress, full, budget)
    runner, found = session.runner, session.found
    reading = project.enter_context(Reading(project, found.evidence))
    work = session.plan()
    share = share_of(work, shard)

    def save(recorded: Recorded, is_partial: bool) -> None:
        tests, calibrations = session.tests_after({})
        carried = Footprints()
        if found.evidence and not session.starts_again:
            add_earlier(carried, found.evidence, found.diffs, superseded=())
            tests = {**found.recordings, **tests}  # the merge drops those that are gone
        ran = {test: each for test, each in recorded.tests.items() if test in runner.results}
        manifest = Manifest(
            suite=project.suite,
            number=share.number,
            split=share.split,
            tests=tuple(case.id for case in session.cases),
            runs=session.runs(recorded.escaped),
            errors=redacted(tuple(runner.errors)),
            floor=None if is_partial or runner.failures or budget < math.inf else floor(),
        )
        make_folder(folder)
        with Part(folder, manifest) as part:
            part.earlier.take_from(project.store)
            earlier = session.evidence(reading, carried, tests, calibrations, is_partial)
            saving.save(project, part.earlier, reading, earlier)
            fresh = runner.footprints, ran, recorded.calibrations
            part.fresh.save(session.evidence(reading, *fresh, is_partial), {}, {}, "")
            part.seal()

    def floor() -> Floor | None:
        evidence = None if session.starts_again else found.evidence
        options = runner.pytest_cov or (evidence.snapshot.pytest_cov if evidence else None)
        rerun = {*runner.results, *(case.id for case in work.cases)}  # in any shard
        carried = evidence, found.diffs, found.superseded_by(rerun, session.cases)
        return coverage_floor.floor_of(project, options, runner.footprints, *carried)

    def own_tests() -> dict[str, Recording]:
        return {t: each for t, each in session.tests_after(runner.results)[0].items() if t in share}

    try:
        session.run([case for case in work.cases if case.id in share])
        session.run_without_gpus(reading.sources)
        session.time_a_sample()
        session.check()
        recorded = session.calibrated(own_tests(), session.escapes())
    except KeyboardInterrupt:
        if runner.results:
            runner.errors.append(f"Shard {share.shard} was interrupted.")
            save(Recorded(own_tests(), runner.results, {}, 0, set(), []), is_partial=True)
        raise
    if budget == math.inf and any(each.blind_spot == PENDING for each in recorded.tests.values()):
        runner.errors.append(f"Shard {share.shard} has no result for some of its tests.")
    with progress.stage("Saving the part"):
        save(recorded, is_partial=bool(runner.errors))
    return recorded


class _Session:
    def __init__(self, project: Project, progress: Progress, full: bool, budget: float) -> None:
        self._project, self._progress = project, progress
        project.store.check()
        self.runner = Runner(project, progress, is_recording=True)
        self.runner.deadline = time.monotonic() + budget
        self.runner.shuffles = full
        self.found = survey(project)
        project.notes += self.found.notes
        self.runner.recordings = self.found.recordings
        self.starts_again = full or bool(self.found.impact.everything) or self.found.is_of_format_1
        self._history = project.store.history()
        self._pace = self.found.evidence.snapshot.pace if self.found.evidence else None
        self._planned: list[Case] = []
        self._due: set[str] = set()
        self._reasons: dict[str, list[Reason]] = {}
        self._sharing = Sharing((), self.found)
        self._pass_on_cpu: set[str] = set()
        self._fail_on_cpu: set[str] = set()
        self._after: dict[str, tuple[str, ...] | None] = {}  # of those that depend on order

    @property
    def cases(self) -> list[Case]:
        return self._planned or self.runner.cases

    def plan(self) -> Work:
        project, found = self._project, self.found
        if self.starts_again:
            with self._progress.stage("Collecting tests"):
                self._planned = self.runner.collect(expect_cpu_only=True)
        else:
            self._planned = current_cases(project, found, self.runner, self._progress)
        reasons = self._reasons = select(self.cases, found.impact, found.evidence)
        if found.evidence:
            without_gpus.to_repeat(reasons, found.impact, found.evidence, self.cases)
        bound = add_predecessors(reasons, self._history, self.cases)
        self._sharing = Sharing(self.cases, found)
        shared = self._sharing.complete(reasons) if found.evidence else frozenset()
        prepare(self.runner, found, reasons, collects_all=bool(bound) or self.starts_again)
        bound |= shared
        self._due = {test for test in reasons if reasons[test][0].kind != "stuck"}
        due = [case for case in self.cases if self.starts_again or case.id in self._due]
        return Work(due, found.recordings, bound)

    def run(self, due: Sequence[Case]) -> None:
        runner, recordings = self.runner, self.found.recordings
        if runner.deadline < math.inf:  # or those that always run could use up every budget
            due = sorted(due, key=lambda case: _runs_every_time(recordings.get(case.id)))
        if due and not runner.errors:
            with self._progress.stage(f"Recording {plural(len(due), 'test')}", len(due)):
                runner.run(due, {}, afresh=self.starts_again)
        runner.dismiss()
        while not (self.starts_again or runner.errors or runner.must_stop) and (
            more := self._sharing.follow_up(runner, self._reasons)
        ):
            self._due |= more.keys()
            with self._progress.stage("Recording the tests that share state with those", len(more)):
                runner.run([case for case in self.cases if case.id in more], {})
        if runner.failures and len(due) < len(self.cases) and self._project.settings.confirm:
            self._retry_in_order()

    def run_without_gpus(self, sources: Mapping[str, bytes]) -> None:
        """So that a change to a branch which is taken only there selects its tests."""
        runner, earlier = self.runner, self.found.recordings
        if not runner.may_fall_back or runner.errors:
            return
        cases = without_gpus.to_try(runner, self.cases, sources)
        simulated = (t for t, e in runner.results.items() if e.outcome == "passed" and e.simulated)
        self._pass_on_cpu = set(simulated) - {case.id for case in cases}  # they saw no GPU
        if not cases:
            return
        on_cpu = runner.trial()
        on_cpu.mode, on_cpu.changed_tests = False, ()
        on_cpu.recordings = {case.id: runner.results[case.id].recording(case) for case in cases}
        with self._progress.stage(f"Recording {plural(len(cases), 'test')} without GPUs too"):
            on_cpu.run(cases, {})
        passed = {test for test, each in on_cpu.results.items() if each.outcome == "passed"}
        failures = {test: on_cpu.results[test] for test in on_cpu.failures}
        regressed = (t for t in failures if t in earlier and earlier[t].passes_on_cpu)
        broken = {t for t in regressed if without_gpus.is_a_loss(failures[t], earlier)}
        self._fail_on_cpu = {t for t in failures if found_no_gpu(failures[t].test.output)} - broken
        without_gpus.add_evidence(
            runner.footprints, on_cpu.footprints, on_cpu.results.keys() - passed, sources
        )
        self._pass_on_cpu |= passed | broken
        runner.results |= {test: without_gpus.told(on_cpu.results[test]) for test in broken}

    def _retry_in_order(self) -> None:
        """A test may have failed only for want of earlier ones, which the whole suite runs."""
        runner, judge, judged = self.runner, self.runner.apart(), set[str]()
        judge.results = runner.results
        judge.recordings = {case.id: self._presumed(case) for case in self.cases}
        # Once only real failures turn up, the recording fails whatever the others are.
        while not runner.must_stop and (left := [t for t in runner.failures if t not in judged]):
            findings = confirm(left, self.cases, judge, self._progress, retries=True)
            judged |= findings.keys()
            self._after |= {test: each.after for test, each in findings.items()}
            if all(each.blame != "order" for each in findings.values()):
                break
        for test in {case.id for case in self.cases} - runner.results.keys():
            runner.footprints.of.pop(Actor("test", test), None)

    def _presumed(self, case: Case) -> Recording:
        """Any test that is not known to fail can serve as a predecessor."""
        known = self.found.recordings.get(case.id)
        if known and known.outcome and not (self.starts_again and known.outcome == "failed"):
            return known
        is_simulated = bool(self._project.suite.simulated_gpus) and not case.is_cpu_only
        return Recording(case, "passed", known.seconds if known else UNKNOWN_SECONDS, is_simulated)

    def time_a_sample(self) -> None:
        if self.starts_again or not self._pace:
            ran = {c.id: r.recording(c) for c in self.cases if (r := self.runner.results.get(c.id))}
            self._pace = measure_pace(ran, self.runner, self._progress)

    def check(self) -> None:
        if self.runner.errors and not self.runner.results:
            raise UserError(f"nothing was recorded: {self.runner.errors[0]}")
        if not self.cases:
            raise no_tests(self._project)

    def tests_after(
        self, results: Mapping[str, Result]
    ) -> tuple[dict[str, Recording], dict[str, Calibration]]:
        """With the calibrations that still hold."""
        found, tests, calibrations = self.found, {}, {}
        for case in self.cases:
            earlier = replace(found.recordings.get(case.id) or Recording(case, None, 0), case=case)
            if case.id in results:
                made = _recording(case, results[case.id], self.runner.footprints)
                is_untried = made.outcome == "failed" and earlier.passes_on_cpu
                tests[case.id] = replace(
                    made,
                    passes_on_cpu=is_untried or case.id in self._pass_on_cpu,
                    fails_on_cpu=case.id in self._fail_on_cpu,
                )
            elif self.starts_again or case.id in self._due:
                tests[case.id] = replace(earlier, blind_spot=PENDING)
            elif found.evidence:
                tests[case.id] = earlier
                if case.id in found.evidence.calibrations:
                    calibrations[case.id] = found.evidence.calibrations[case.id]
        return tests, calibrations

    def evidence(
        self,
        reading: Reading,
        footprints: Footprints,
        tests: Mapping[str, Recording],
        calibrations: Mapping[str, Calibration],
        is_partial: bool,
    ) -> Evidence:
        before = self.found.evidence.snapshot if self.found.evidence else None
        startup = saving.startup_of(self.runner, footprints, before, self.starts_again)
        evidence = saving.evidence_of(
            self._project, reading, footprints, tests, calibrations, startup, is_partial
        )
        return replace(evidence, snapshot=replace(evidence.snapshot, pace=self._pace))

    def escapes(self) -> set[str]:
        found, settings = self.found, self._project.settings
        if not self.runner.failures or not (settings.prune or settings.reduce):
            return set()
        selected = select(self.cases, found.impact, found.evidence)
        return reductions.escapes(reductions.bets_on(selected, found, self._history), self.runner)

    def runs(self, escaped: Container[str]) -> dict[str, History]:
        return {
            test: History(
                int(result.outcome == "failed"),
                escapes=int(test in escaped),
                after=self._after.get(test),
            )
            for test, result in self.runner.results.items()
        }

    def calibrated(self, tests: Mapping[str, Recording], escaped: set[str]) -> Recorded:
        project, runner, start = self._project, self.runner, time.monotonic()
        found = calibrate(project, tests, runner, self._progress) if project.settings.reduce else {}
        seconds = time.monotonic() - start
        return Recorded(tests, runner.results, found, seconds, escaped, runner.errors)


def _runs_every_time(recording: Recording | None) -> bool:
    if not recording or recording.blind_spot == PENDING:
        return False
    return recording.outcome == "failed" or bool(recording.blind_spot)


def _route(case: Case, result: Result, footprints: Footprints) -> int:
    footprint = footprints.of.get(Actor("test", case.id))
    ran = footprint.ran if footprint else {}
    ran[case.path] = ran.get(case.path, 0) & ~lines_of(result.test.delegating)
    return crc32(ascii(sorted((path, hex(lines)) for path, lines in ran.items())).encode())


def _recording(case: Case, result: Result, footprints: Footprints) -> Recording:
    actors = [Actor("test", case.id), *result.test.fixtures]
    parts = [footprints.of[actor] for actor in actors if actor in footprints.of]
    shared = [actor for actor in result.test.fixtures if actor in footprints.of]
    blind_spots = [*(each.blind_spot for each in parts), footprints.blind_spot_for_all]
    gpus = {process: count for each in parts for process, count in each.real_gpus.items()}
    processes = max((each.children for each in parts), default=0)
    has_port = max(len(gpus), processes) > 1 or any(each.names_a_port for each in parts)
    return replace(
        result.recording(case),
        processes=max(processes, result.activity.gpus) if processes else 0,
        leftovers=result.test.leftovers + files_written(footprints.of.get(actors[0])),
        writes_shared=any(each.writes_shared for each in parts),
        costly_fixture=next(iter(result.test.costly_fixtures), ""),
        route=_route(case, result, footprints),
        real_gpus=max([len(gpus), *gpus.values()]),
        may_fix_a_port=has_port and not any(each.asks_for_free_port for each in parts),
        shared=(*shared, *[COMPILER] * any(each.calls_compiled_code for each in parts)),
        blind_spot=next(filter(None, blind_spots), ""),
        scripts=tuple(
            sorted({p for each in parts for p, ran in each.ran.items() if ran & AS_SCRIPT})
        ),
        runs_unknown_code=any(each.runs_unknown_code for each in parts),
        programs=tuple(sorted({program for each in parts for program in each.programs})),
    )
