"""Runs at full size what the evidence no longer vouches for, and stores the new evidence."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fastci_action.change import analyse_change
from fastci_action.confirm.escapes import escapes
from fastci_action.confirm.retry import confirm
from fastci_action.errors import UserError
from fastci_action.evidence.model import Calibration, Case, Recording
from fastci_action.execute.collect import collect, current_tests, no_tests
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Interrupted, Result
from fastci_action.execute.run import run_suite, run_tests
from fastci_action.plan.reductions import prune_and_reduce
from fastci_action.plan.selection import Selection, select_tests
from fastci_action.project.context import Project
from fastci_action.record.calibration import calibrate
from fastci_action.record.destinations import ToPart, ToStore
from fastci_action.record.pace import measure_pace
from fastci_action.record.run import PENDING, RecordRun
from fastci_action.record.sources import Sources
from fastci_action.record.without_gpus import record_without_gpus
from fastci_action.select import select
from fastci_action.shards.model import Shard, Share
from fastci_action.shards.splitting import UNKNOWN_SECONDS, Work, share_of
from fastci_action.support.text import plural

__all__ = ["PENDING", "Recorded", "record", "work_to_record"]


@dataclass(frozen=True)
class Recorded:
    tests: Mapping[str, Recording]
    results: Mapping[str, Result]  # of those that ran this time
    calibrations: Mapping[str, Calibration]
    calibration_seconds: float
    escaped: frozenset[str]
    errors: Sequence[str]


def record(
    project: Project,
    progress: Progress,
    full: bool = False,
    budget: float = math.inf,
    part: tuple[Shard | Share, Path] | None = None,
) -> Recorded:
    """Into the store; or one shard's `part`, into a folder."""
    if part and part[1].exists() and (part[1].is_file() or any(part[1].iterdir())):
        raise UserError(f"a part needs a new or empty folder, which {part[1]} is not")
    run = _begin(project, full, budget)
    if not part and (problem := project.store.problem):
        project.notes.append(f"{problem}. It was moved to {project.store.set_aside().name}.")
    with Sources(project, run.analysis.evidence) as sources, WorkerPool(project, progress) as pool:
        destination: ToStore | ToPart = ToStore(project, sources)
        if run.starts_afresh and not part:
            steps = _record_suite(pool, run)
        else:
            run, selection, work = _plan(pool, run)
            due = work.cases
            if part:
                destination = ToPart(project, sources, share := share_of(work, part[0]), part[1])
                due = [case for case in due if case.id in share]
            steps = _record_due(pool, run, selection, due)
        try:
            for step in steps:
                run = step
                sources.get_ready(
                    p for each in run.results.footprints.of.values() for p in each.ran
                )
            results, without = record_without_gpus(
                pool, run.cases, run.results, run.options, sources.python
            )
            run = replace(run, results=results, without_gpus=without)
            run = _with_pace(pool, run)
        except KeyboardInterrupt as error:
            if isinstance(error, Interrupted):
                run = replace(run.then(error.results), cases=run.cases or list(error.cases))
            if run.results.of:
                destination.save_interrupted(run)
            raise
        if run.results.errors and not run.results.of:
            raise UserError(f"nothing was recorded: {run.results.errors[0]}")
        if not run.cases:
            raise no_tests(project)

        # Before the rest, which takes long and which evidence can do without.
        run, tests = destination.save(run, progress)
        calibrations: Mapping[str, Calibration] = {}
        try:
            run = _with_escapes(pool, run)
            start = time.monotonic()
            if project.settings.reduce:
                earlier = {} if full else _calibrations_of_unedited_tests(run)
                calibrations = calibrate(pool, tests, run.results, run.options, earlier)
        finally:
            destination.finish(run, calibrations, progress)
    seconds = time.monotonic() - start
    reduced = {test: each for test, each in calibrations.items() if each.workload}
    return Recorded(tests, run.results.of, reduced, seconds, run.escaped, run.results.errors)


def work_to_record(project: Project, progress: Progress, full: bool) -> Work:
    with WorkerPool(project, progress) as pool:
        _, _, work = _plan(pool, _begin(project, full, math.inf))
        pool.release()
    return work


def _begin(project: Project, full: bool, budget: float) -> RecordRun:
    project.store.check()
    deadline = time.monotonic() + budget
    analysis = analyse_change(project)
    project.notes += analysis.notes
    options = RunOptions(
        analysis.recordings,
        tracing=Tracing("evidence"),
        is_recording=True,
        starts_afresh=full or bool(analysis.impact.everything) or analysis.is_of_format_1,
        shuffles=full,
        deadline=deadline,
    )
    pace = analysis.evidence.snapshot.pace if analysis.evidence else None
    return RecordRun(analysis, project.store.history(), options, pace)


def _plan(pool: WorkerPool, run: RecordRun) -> tuple[RecordRun, Selection, Work]:
    analysis, options = run.analysis, run.options
    if run.starts_afresh:
        collection = collect(pool, options)
    else:
        collection = current_tests(pool, analysis, options)
        analysis.complete(collection.results.footprints)
    selection = select_tests(collection, analysis, run.history, options)
    options = selection.options
    if run.starts_afresh:
        options = replace(options, also_collected=None)
    due = frozenset(test for test, each in selection.reasons.items() if each[0].kind != "stuck")
    run = replace(run, options=options, cases=selection.cases, due=due)
    cases = [case for case in run.cases if run.starts_afresh or case.id in due]
    bound = selection.order_bound if analysis.evidence else frozenset()
    return run.then(collection.results), selection, Work(cases, analysis.recordings, bound)


def _record_suite(pool: WorkerPool, run: RecordRun) -> Iterator[RecordRun]:
    with pool.progress.stage("Recording every test"):
        suite = run_suite(pool, run.options)
    options = replace(run.options, known_broken=suite.broken_files)
    yield replace(run, options=options, cases=suite.cases, results=suite.results)


def _record_due(
    pool: WorkerPool, run: RecordRun, selection: Selection, due: Sequence[Case]
) -> Iterator[RecordRun]:
    """Yields each state that is worth saving, should the recording be interrupted."""
    options, stage = run.options, pool.progress.stage
    if options.deadline < math.inf:  # or those that always run could use up every budget
        due = sorted(due, key=lambda case: _runs_every_time(options.recordings.get(case.id)))
    if due and not run.results.errors:
        with stage(f"Recording {plural(len(due), 'test')}", len(due)):
            yield (run := run.then(run_tests(pool, due, options)))
    yield (run := run.then(pool.release()))
    while not (run.starts_afresh or run.results.errors or options.must_stop(run.results)) and (
        more := selection.sharing.follow_up(run.results, selection.reasons)
    ):
        yield (run := replace(run, due=run.due.union(more), results=run.results.without(more)))
        with stage("Recording the tests that share state with those", len(more)):
            cases = [case for case in run.cases if case.id in more]
            yield (run := run.then(run_tests(pool, cases, options)))
    # A test may have failed only for want of earlier ones, which the whole suite runs.
    if run.results.failures and len(due) < len(run.cases):
        recordings = {case.id: _presumed(case, pool.project, run) for case in run.cases}
        presuming = replace(options, recordings=recordings)
        results, findings = confirm(pool, run.cases, run.results, presuming, {}, options.deadline)
        yield replace(run, results=results, findings=findings)


def _runs_every_time(recording: Recording | None) -> bool:
    if not recording or recording.blind_spot == PENDING:
        return False
    return recording.outcome == "failed" or bool(recording.blind_spot)


def _presumed(case: Case, project: Project, run: RecordRun) -> Recording:
    """Any test that is not known to fail can serve as a predecessor."""
    known = run.analysis.recordings.get(case.id)
    if known and known.outcome and not (run.starts_afresh and known.outcome == "failed"):
        return known
    is_simulated = bool(project.suite.simulated_gpus) and not case.is_cpu_only
    return Recording(case, "passed", known.seconds if known else UNKNOWN_SECONDS, is_simulated)


def _calibrations_of_unedited_tests(run: RecordRun) -> dict[str, Calibration]:
    known = run.analysis.evidence.calibrations if run.analysis.evidence else {}
    unedited = (case.id for case in run.cases if case.path not in run.analysis.diffs)
    return {test: known[test] for test in unedited if test in known}


def _with_pace(pool: WorkerPool, run: RecordRun) -> RecordRun:
    if run.pace and not run.starts_afresh:
        return run
    ran = {c.id: result.recording(c) for c in run.cases if (result := run.results.of.get(c.id))}
    return replace(run, pace=measure_pace(pool, ran, run.results, run.options))


def _with_escapes(pool: WorkerPool, run: RecordRun) -> RecordRun:
    analysis, settings = run.analysis, pool.project.settings
    if not run.results.failures or not (settings.prune or settings.reduce):
        return run
    selected = select(run.cases, analysis.impact, analysis.evidence)
    reductions = prune_and_reduce(selected, analysis, run.history)
    return replace(run, escaped=escapes(pool, reductions, run.results, run.options))
