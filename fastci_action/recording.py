"""Runs at full size what the evidence no longer vouches for, and stores the new evidence."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from zlib import crc32

from msgspec.structs import replace

from fastci_action import coverage_delta, deferral
from fastci_action.calibration import calibrate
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
    Snapshot,
)
from fastci_action.evidence.update import add_earlier
from fastci_action.execute.runner import Runner
from fastci_action.execute.transcript import Result
from fastci_action.project import variables
from fastci_action.project.context import Project
from fastci_action.project.reading import Reading
from fastci_action.report.progress import Progress
from fastci_action.select import add_predecessors, select
from fastci_action.source.lines import lines_of
from fastci_action.survey import Survey, current_cases, no_tests, survey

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
    runner = Runner(project, progress, is_recording=True)
    runner.deadline = time.monotonic() + budget
    project.store.check()
    found = survey(project)
    if problem := project.store.problem:
        project.notes.append(f"{problem}. It was moved to {project.store.set_aside().name}.")
    project.notes += found.notes
    runner.recordings = found.recordings
    starts_again = full or bool(found.impact.everything)
    history = project.store.history()
    reading = project.enter_context(Reading(project, found.evidence))

    due: Collection[str] | None = None  # all
    cases: list[Case] = []
    try:
        if starts_again:
            with progress.stage("Recording every test"):
                runner.run_all()
        else:
            cases = current_cases(project, found, runner, progress)
            due = _run_affected(cases, found, history, runner, progress)
            runner.dismiss()
    except KeyboardInterrupt:
        if runner.results:
            # A test whose turn had not come may have been one of those.
            due = None if starts_again else select(cases, found.impact, found.evidence)
            _save(project, reading, found, runner, cases or runner.cases, due, is_partial=True)
        raise
    if runner.errors and not runner.results:
        raise UserError(f"nothing was recorded: {runner.errors[0]}")
    if not (cases := cases or runner.cases):
        raise no_tests(project)

    with progress.stage("Saving the evidence"):
        tests = _save(project, reading, found, runner, cases, due, is_partial=bool(runner.errors))
    escaped: set[str] = set()
    if runner.failures and (project.settings.prune or project.settings.reduce):
        selected = select(cases, found.impact, found.evidence)
        escaped = deferral.escapes(deferral.bets_on(selected, found, history), runner)
    project.store.add_history(
        {
            test: History(int(result.outcome == "failed"), escapes=int(test in escaped))
            for test, result in runner.results.items()
        }
    )
    start = time.monotonic()
    calibrations = calibrate(project, tests, runner, progress) if project.settings.reduce else {}
    project.store.set_calibrations(calibrations)
    seconds = time.monotonic() - start
    return Recorded(tests, runner.results, calibrations, seconds, escaped, runner.errors)


def _run_affected(
    cases: list[Case],
    found: Survey,
    history: Mapping[str, History],
    runner: Runner,
    progress: Progress,
) -> Collection[str]:
    reasons = select(cases, found.impact, found.evidence)
    add_predecessors(reasons, history, cases)
    due = [case for case in cases if case.id in reasons and reasons[case.id][0].kind != "stuck"]
    if runner.deadline < math.inf:  # or those that always run could use up every budget
        due.sort(key=lambda case: _runs_every_time(found.recordings.get(case.id)))
    if due and not runner.errors:
        with progress.stage("Recording the affected tests", len(due)):
            runner.run(due, {})
    return {case.id for case in due}


def _runs_every_time(recording: Recording | None) -> bool:
    if not recording or recording.blind_spot == PENDING:
        return False
    return recording.outcome == "failed" or bool(recording.blind_spot)


def _save(
    project: Project,
    reading: Reading,
    found: Survey,
    runner: Runner,
    cases: list[Case],
    due: Collection[str] | None,
    is_partial: bool,
) -> dict[str, Recording]:
    footprints, tests, calibrations = runner.footprints, {}, {}
    for case in cases:
        earlier = replace(found.recordings.get(case.id) or Recording(case, None, 0), case=case)
        if case.id in runner.results:
            tests[case.id] = _recording(case, runner.results[case.id], footprints)
        elif due is None or case.id in due:
            tests[case.id] = replace(earlier, blind_spot=PENDING)
        elif found.evidence:
            tests[case.id] = earlier
            calibrations[case.id] = found.evidence.calibrations.get(case.id)
    if found.evidence and due is not None:
        add_earlier(
            footprints, found.evidence, found.diffs, found.superseded_by(runner.results, cases)
        )

    uses, calls = footprints.edges_within(reading.sources.keys())
    before = found.evidence.snapshot if found.evidence else None
    snapshot = Snapshot(
        commit=project.repository.head,
        time=time.time(),
        is_partial=is_partial,
        packages=reading.packages,
        variables=variables.hashes_of(
            variables.named_in(reading.sources.values()), project.environment
        ),
        files=project.files,
        binary=reading.binary,
        resident=frozenset(footprints.resident),
        coverage={
            path: coverage_delta.score(countable, coverage_delta.lines_run(uses.get(path, ())))
            for path, countable in reading.countables.items()
        },
        startup_seconds=runner.startup_seconds or (before.startup_seconds if before else 0),
        uses_xdist=runner.uses_xdist if runner.results or not before else before.uses_xdist,
        startup_writes=bool(before and due is not None and before.startup_writes)
        or any(
            each.writes_shared
            for actor, each in footprints.of.items()
            if actor.kind in ("session", "import")
        ),
    )
    kept = {test: each for test, each in calibrations.items() if each}
    sources = {project.files[path]: source for path, source in reading.sources.items()}
    project.store.save(
        Evidence(snapshot, tests, kept, uses, calls),
        sources,
        reading.outlines,
        project.analyser.version,
    )
    return tests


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
