"""A pull request's stages, in order. `commands/` shows the report, and `publish/` posts it."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fastci_action.change import analyse_change
from fastci_action.change.revision import statements_of, to_recount
from fastci_action.change.sets import may_rely_on_hashes, ran_new_sets, sharing_seeds
from fastci_action.confirm import history
from fastci_action.confirm.escapes import escapes
from fastci_action.confirm.failures import confirm_failures
from fastci_action.confirm.full_size import confirm_at_full_size
from fastci_action.confirm.pruned import pruned_to_run
from fastci_action.confirm.run import Run
from fastci_action.confirm.training import compare_training
from fastci_action.confirm.without_gpus import confirm_without_gpus
from fastci_action.execute.ahead import HeadStart, start_ahead
from fastci_action.execute.collect import collect, current_tests, get_ready_without_gpus
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.parallel import may_count_gpus, run_in_parallel
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests
from fastci_action.order.risk import risks
from fastci_action.plan import Plan
from fastci_action.plan.notes import STALE_DAYS, days_behind, notes_on
from fastci_action.plan.reductions import prune_and_reduce
from fastci_action.plan.selection import select_tests
from fastci_action.plan.sparing import sparing_for
from fastci_action.plan.whole import whole_if_quicker
from fastci_action.plan.without_gpus import is_repeat_expected
from fastci_action.project.context import Project
from fastci_action.report.build import build_report
from fastci_action.report.head_coverage import coverage_of, with_floor
from fastci_action.report.model import Coverage, Report
from fastci_action.report.shadow import compared
from fastci_action.shards.model import Shard, Share
from fastci_action.source.statements import Statements


def run_change(
    project: Project,
    base: str,
    progress: Progress,
    shard: Shard | Share | None = None,
    shadow: bool = False,
) -> Report:
    with WorkerPool(project, progress) as pool:
        return carry_out(pool, make_plan(pool, base, shard, shadow), shadow)


def plan_change(project: Project, base: str, progress: Progress) -> Run:
    """Runs no test, so the results hold only what collection showed."""
    with WorkerPool(project, progress) as pool:
        return make_plan(pool, base, runs_tests=False).then(pool.release())


def make_plan(
    pool: WorkerPool,
    base: str,
    shard: Shard | Share | None = None,
    shadow: bool = False,
    runs_tests: bool = True,
) -> Run:
    project, settings = pool.project, pool.project.settings
    deadline = math.inf if settings.budget is None else time.monotonic() + settings.budget

    change = project.repository.change_since(base, project.files)

    tracing = Tracing("lines", changed=sorted(change.lines))
    options = RunOptions(tracing=tracing, shares_starts=True, repeats_seeds=True)
    head_start = HeadStart(pool, replace(options, deadline=deadline, fail_fast=settings.fail_fast))
    analysis = analyse_change(project, change, head_start)
    options = replace(
        head_start.options,
        recordings=analysis.recordings,
        shares_starts=pool.is_collecting or not may_rely_on_hashes(analysis),
    )
    if analysis.impact.reasons:
        pool.expect_tests()
    elif analysis.needs_only_imports and not shadow:
        pool.expect_no_tests(options)
    if runs_tests and analysis.impact.needs_collection and is_repeat_expected(analysis):
        get_ready_without_gpus(pool, analysis.evidence, options)
    collection = current_tests(pool, analysis, options)
    if runs_tests and not shard and not collection.is_fresh:
        start_ahead(pool, analysis, options)
    analysis.complete(collection.results.footprints)
    if may_rely_on_hashes(analysis):
        if pool.shares_starts(options):
            collection = replace(collection, results=collection.results.then(pool.release()))
        options = replace(options, shares_starts=False)
    past_runs = project.store.history()
    selection = select_tests(collection, analysis, past_runs, options)
    reductions = prune_and_reduce(selection.reasons, analysis, past_runs)
    commits = project.repository.past_of(change.base) if selection.reasons else {}
    risk_of = risks(selection.reasons, analysis.evidence, past_runs, commits)

    # Only the merge knows whether shards reach the project's floor, and it can run no test.
    is_for_floor = shard and analysis.evidence and analysis.evidence.snapshot.pytest_cov
    stand_ins = reductions.stand_ins if settings.prune and not is_for_floor else {}
    days = days_behind(analysis.evidence, (change.base, project.repository.head))
    notes = notes_on(analysis, selection, days, is_collected=not collection.results.errors)
    plan = Plan(
        change=change,
        head=project.repository.head,
        simulated_gpus=project.suite.simulated_gpus,
        analysis=analysis,
        cases=selection.cases,
        was_collected=collection.is_fresh,
        reasons=selection.reasons,
        possible=reductions,
        stand_ins=stand_ins,
        workloads=reductions.workloads if settings.reduce and not is_for_floor else {},
        risks=risk_of,
        history=past_runs,
        order_bound=selection.order_bound,
        sharing=selection.sharing,
        on_cpu=selection.on_cpu if project.may_fall_back else frozenset(),
        notes=(*project.notes, *notes),
        is_stale=days >= STALE_DAYS,
    ).at_full_size(stand_ins)
    if shard:
        plan = plan.for_shard(shard, shadow)
    if settings.budget is not None:
        plan = plan.within(settings.budget)
    return Run(plan, selection.options, collection.results)


def carry_out(pool: WorkerPool, run: Run, shadow: bool = False) -> Report:
    project, settings = pool.project, pool.project.settings
    if not shadow:
        run = replace(run, plan=whole_if_quicker(run.plan, project, run.options))
    if run.plan.on_cpu & run.plan.to_run:
        get_ready_without_gpus(pool, run.plan.evidence, run.options)
    with ThreadPoolExecutor(1) as beside:
        evidence = run.plan.evidence
        counting = beside.submit(statements_of, project, evidence, to_recount(project, evidence))
        run = _execute(pool, run, "Running the selected tests", run.plan.to_run, spares=True)
        run = confirm_without_gpus(pool, run)
        run = _execute_with_own_seeds(pool, run.then(pool.release()))
    counted = counting.result()
    run = _trace_strays(pool, run, counted)
    run = _execute_pruned(pool, run, counted)
    run = _execute_followers(pool, run, may_run_whole=not shadow)
    run, coverage = _hold_to_floor(pool, run, counted)
    if not (settings.prune or settings.reduce):  # as in a merge queue
        run = replace(run, escaped=escapes(pool, run.plan.possible, run.results, run.options))
    if not shadow:
        return build_report(history.remember(project, run), coverage)
    alone = build_report(run, coverage)
    run = history.remember(project, _execute_the_rest(pool, run))
    return compared(alone, build_report(run, coverage_of(run, counted)))


def _execute(pool: WorkerPool, run: Run, title: str, tests: set[str], spares: bool = False) -> Run:
    """Riskiest first. It goes on after stopping for a failure that is not confirmed."""
    while tests and not run.must_stop:
        with pool.progress.stage(title, len(tests)):
            run = _run_once(pool, run, tests, spares)
        # pytest also stops for a failure that the simulation then took the blame for.
        had_stopped = run.must_stop or (run.options.fail_fast and tests & run.results.of.keys())
        run = compare_training(pool, confirm_at_full_size(pool, run))
        run = compare_training(pool, confirm_failures(pool, run))
        tests = tests - run.results.of.keys()
        if not had_stopped:
            return run
    return replace(run, unreached=run.unreached | tests)


def _run_once(pool: WorkerPool, run: Run, tests: set[str], spares: bool) -> Run:
    plan, cases, options = run.plan, run.plan.in_order(tests), run.options
    if spares:
        sparing = sparing_for(plan, tests, options.changed_tests, run.has_new_failure)
        options = replace(options, sparing=sparing)
    if plan.evidence and not may_count_gpus(plan.analysis.diffs.values()):
        bound = {case.path for case in cases if case.id in plan.order_bound}
        free = [case for case in cases if case.path not in bound]
        run = run.then(run_in_parallel(pool, free, options, plan.workloads, plan.evidence))
    if run.must_stop:
        return run
    left = [case for case in cases if case.id not in run.results.of]
    return run.then(run_tests(pool, left, options, plan.workloads))


def _execute_with_own_seeds(pool: WorkerPool, run: Run) -> Run:
    """Ranks that shared a start had the same order in their sets."""
    footprints, tests = run.results.footprints, set(run.results.passes)
    if not pool.shares_starts(run.options):
        tests = sharing_seeds(tests, footprints)
    if run.has_new_failure or not tests or not ran_new_sets(run.plan.analysis, footprints):
        return run
    run = replace(run, options=replace(run.options, shares_starts=False)).without_results(tests)
    return _execute(pool, run, "Running them with a hash seed for each rank", tests)


def _trace_strays(pool: WorkerPool, run: Run, counted: Mapping[str, Statements]) -> Run:
    """For the patch's coverage alone: they keep their outcomes."""
    tests = {test for test, each in run.results.of.items() if each.test.has_strayed}
    if run.must_stop or not tests or not coverage_of(run, counted).uncovered:
        return run
    with pool.progress.stage("Tracing the tests that came to changed code unforeseen", len(tests)):
        options = replace(run.options.for_retry(), is_shown=False)
        traced = run_tests(pool, run.plan.in_order(tests), options, run.plan.workloads)
    return replace(run, results=run.results.with_retry(traced))


def _execute_pruned(pool: WorkerPool, run: Run, counted: Mapping[str, Statements]) -> Run:
    if run.must_stop or not run.plan.stand_ins:
        return run
    if not (tests := pruned_to_run(run, coverage_of(run, counted).uncovered)):
        return run
    run = replace(run, plan=run.plan.unpruned(tests))
    run = _execute(pool, run, "Running pruned tests, for what is left uncovered", tests)
    return confirm_without_gpus(pool, run)


def _execute_followers(pool: WorkerPool, run: Run, may_run_whole: bool) -> Run:
    """The tests after one that now leaves other state than it did on the base."""
    if run.plan.is_whole and not _was_restarted_by_failure(run.results):
        return run
    unwatched = {test for test, each in run.results.of.items() if not each.test.is_watched}
    if unwatched and not run.has_new_failure:  # the failure before them did not stand
        earlier = run.plan.sharing.predecessors({t: run.plan.reasons[t] for t in unwatched})
        again = unwatched.union(earlier)
        run = run.with_more(earlier).without_results(again)
        run = _execute(pool, run, "Running again the tests after that failure", again)
    while not run.has_new_failure and (
        more := run.plan.sharing.follow_up(run.results, run.plan.reasons, run.plan.workloads)
    ):
        run = run.with_more(more).without_results(more)
        plan = whole_if_quicker(run.plan, pool.project, run.options, more.keys())
        if may_run_whole and plan.is_whole and not run.plan.is_whole:
            run = replace(run, plan=plan).without_results(plan.to_run)
            run = _execute(pool, run, "Running the whole suite", plan.to_run, spares=True)
            return _execute_followers(pool, run, may_run_whole=False)
        run = _execute(pool, run, "Running the tests that share state with those", set(more))
        run = run.with_other_shards_failures()
    return run


def _was_restarted_by_failure(results: Results) -> bool:
    processes = {each.process for each in results.of.values()}
    ways = {each.simulated for each in results.of.values()}
    return bool(results.failures) and len(processes) > len(ways)


def _hold_to_floor(
    pool: WorkerPool, run: Run, counted: Mapping[str, Statements]
) -> tuple[Run, Coverage]:
    """The project's own. A pruned or reduced test may be all that takes a branch."""
    held, coverage = with_floor(pool.project, run, coverage_of(run, counted))
    spared = {*run.plan.stand_ins, *run.plan.workloads}
    if held.results.errors == run.results.errors or not spared:
        return held, coverage
    run = replace(run, plan=run.plan.unpruned(spared).at_full_size(spared)).without_results(spared)
    run = _execute(pool, run, "Running pruned and reduced tests in full, for coverage", spared)
    return with_floor(pool.project, run, coverage_of(run, counted))


def _execute_the_rest(pool: WorkerPool, run: Run) -> Run:
    """For shadow mode: all that was spared, at full size. pytest is asked which tests there are."""
    options, cases = replace(run.options, deadline=math.inf, fail_fast=False), run.plan.cases
    if not run.plan.was_collected:
        collection = collect(pool, options)
        run, cases = run.then(collection.results), collection.cases
        options = replace(options, known_broken=collection.broken_files)
    again = run.plan.workloads.keys() - run.results.of.keys()
    again.update(test for test in run.results.passes if test in run.plan.workloads)
    plan = run.plan.of_everything(cases).at_full_size(again)
    run = replace(run, plan=plan, options=options, unreached=frozenset()).without_results(again)
    run = _execute(pool, run, "Running the other tests", plan.to_run - run.results.of.keys())
    return run.then(pool.release())
