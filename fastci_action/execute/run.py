"""Runs tests on simulated GPUs and, where those are in a test's way, without."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fastci_action.evidence.model import Case, Workload
from fastci_action.execute import cpu_fallback
from fastci_action.execute.activity import Activity
from fastci_action.execute.batch import Batch, Request
from fastci_action.execute.collect import Collection, collect_once, collection_of, does_not_collect
from fastci_action.execute.events import Finished
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Interrupted, Result, Results
from fastci_action.project.context import Project


def run_tests(
    pool: WorkerPool,
    cases: Sequence[Case],
    options: RunOptions,
    workloads: Mapping[str, Workload] | None = None,
) -> Results:
    """In this order, but for those that run with simulated GPUs and those that run without."""
    groups: dict[bool, list[Case]] = {}
    for case in cases:
        groups.setdefault(is_simulated(case, pool.project, options), []).append(case)
    results = Results()
    for number, (simulated, group) in enumerate(groups.items()):
        if number and options.must_stop(results):
            break
        first = _run_group(pool, group, workloads or {}, options, simulated)
        inconclusive, second = _inconclusive(first, pool.project, options), None
        if (again := [c for c in group if c.id in inconclusive]) and not first.was_interrupted:
            second = _to_the_end(pool, _request(again, {}, options), options, not simulated)
        results = _settled(results, first, inconclusive, second, options)
        broken = (each for each in first.broken.items() if each[0] not in options.known_broken)
        results = results.with_errors(first.problem, *(does_not_collect(*e) for e in broken))
        results = results.updated(_of_uncollected(group, first, results, options))
    return results


def run_suite(pool: WorkerPool, options: RunOptions) -> Collection:
    """Every test, which saves the separate collection that `run_tests` needs."""
    project, recordings, results = pool.project, options.recordings, Results()
    request = Request(deadline=options.deadline, fail_fast=options.fail_fast)
    simulated = bool(project.suite.simulated_gpus)
    first = _to_the_end(pool, replace(request, needs_every_file=True), options, simulated)
    if project.may_fall_back and first.broken and not first.was_interrupted:
        # pytest ran nothing. Is that the simulation's doing?
        on_cpu = collect_once(pool, options, simulated=False)
        results = first.results.then(on_cpu.results)
        if (collection := collection_of([first, on_cpu], results, recordings)).results.errors:
            return replace(collection, results=collection.results.then(pool.release()))
        first = _to_the_end(pool, request, options, simulated=True)
    inconclusive, second = _inconclusive(first, project, options), None
    may_differ = inconclusive or first.has_torch or first.broken or first.problem
    if project.may_fall_back and may_differ and not first.was_interrupted:
        left_out = [test for test in first.cases if test not in inconclusive]
        second = _to_the_end(pool, Request(left_out=left_out), options, simulated=False)
    results = _settled(results, first, inconclusive, second, options)
    return collection_of([first, second] if second else [first], results, recordings)


def is_simulated(case: Case, project: Project, options: RunOptions) -> bool:
    """Unless the options say otherwise, a test starts where it ran when it was recorded."""
    if options.simulated is not None:
        return options.simulated
    is_unknown = options.starts_afresh or case.id in options.changed_tests
    known = None if is_unknown else options.recordings.get(case.id)
    was_on_cpu = known and known.outcome not in (None, "failed") and not known.simulated
    is_for_cpu = project.may_fall_back and (case.is_cpu_only or was_on_cpu)
    return bool(project.suite.simulated_gpus) and not is_for_cpu


def _request(
    cases: Sequence[Case], workloads: Mapping[str, Workload], options: RunOptions
) -> Request:
    reduced = {case.id: workloads[case.id] for case in cases if case.id in workloads}
    others = options.also_collected
    files = None if others is None else sorted({case.path for case in cases}.union(others))
    known = filter(None, (options.recordings.get(case.id) for case in cases))
    seeds = {each.case.id: each.seed for each in known if each.seed and options.repeats_seeds}
    return Request([case.id for case in cases], files, workloads=reduced, seeds=seeds)


def _run_group(
    pool: WorkerPool,
    cases: Sequence[Case],
    workloads: Mapping[str, Workload],
    options: RunOptions,
    simulated: bool,
) -> Batch:
    request = _request(cases, workloads, options)
    request = replace(request, deadline=options.deadline, fail_fast=options.fail_fast)
    batch = _to_the_end(pool, request, options, simulated)
    there = {_function_of(test) for test in batch.cases}
    is_explained = batch.has_every_file or batch.broken or batch.skipped_files or batch.problem
    if is_explained or batch.was_interrupted or all(_function_of(c.id) in there for c in cases):
        return batch
    # A plugin such as pytest-split chooses among whichever tests were collected.
    request = replace(request, files=None, left_out=[*batch.results.of])
    whole = _to_the_end(pool, request, options, simulated)
    return replace(whole, results=batch.results.then(whole.results))


def _to_the_end(pool: WorkerPool, request: Request, options: RunOptions, simulated: bool) -> Batch:
    """Starts pytest again after a test that took it down."""
    whole = last = pool.run(request, options, simulated)
    wanted = set(whole.cases if request.tests is None else request.tests)
    while last.was_cut_short and not last.was_interrupted:
        request = replace(request, left_out=[*request.left_out, *last.results.of])
        if wanted.issubset(request.left_out):
            break
        last = pool.run(request, options, simulated)
        whole = replace(
            whole,
            results=whole.results.then(last.results),
            problem=whole.problem or last.problem,
            was_interrupted=last.was_interrupted,
        )
    return whole


def _inconclusive(batch: Batch, project: Project, options: RunOptions) -> set[str]:
    if not project.may_fall_back or options.simulated is not None:
        return set()
    results, base = batch.results.of.items(), options.recordings
    found = {test for test, each in results if cpu_fallback.is_inconclusive(each, base.get(test))}
    if batch.has_torch:
        return found
    skips = (test for test, each in results if each.outcome == "skipped" and test in base)
    return found.difference(test for test in skips if base[test].outcome == "skipped")  # both ways


def _settled(
    earlier: Results,
    first: Batch,
    inconclusive: set[str],
    second: Batch | None,
    options: RunOptions,
) -> Results:
    retried = second.results if second else Results()
    results = earlier.then(
        cpu_fallback.settled(first.results, inconclusive, retried, options.recordings)
    )
    if not (second or first).was_interrupted:
        return results
    results = results.without(inconclusive - retried.of.keys())
    if options.cancelled.is_set():
        return results
    if options.is_recording:
        raise Interrupted(results, () if first.broken else first.cases.values())
    raise KeyboardInterrupt


def _of_uncollected(
    cases: Sequence[Case], batch: Batch, results: Results, options: RunOptions
) -> dict[str, Result]:
    """Tests whose file skipped itself, or whose parameters have other ids in every run."""
    found = {}
    for case in (case for case in cases if case.id not in results.of):
        function = _function_of(case.id)
        if function.partition("::")[0] in batch.skipped_files:
            skip = Finished(case.id, "skipped", 0, message="its file skips itself")
            found[case.id] = Result(skip, Activity.of(()), simulated=False)
        elif case.id not in batch.cases and not options.is_recording:
            twins = (test for test in batch.results.of if _function_of(test) == function)
            if others := [results.of[test] for test in twins if test in results.of]:
                found[case.id] = max(others, key=lambda each: each.outcome == "failed")
    return found


def _function_of(test: str) -> str:
    return test.partition("[")[0]
