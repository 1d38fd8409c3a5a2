"""Runs without GPUs too the tests that passed on simulated ones, and take other branches there."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import or_

from msgspec import structs

from fastci_action.confirm.failures import confirm_failures
from fastci_action.confirm.run import Run
from fastci_action.evidence.footprints import Footprint, Footprints
from fastci_action.evidence.model import Actor, Recording
from fastci_action.execute import needs_gpu
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Result
from fastci_action.execute.run import run_tests
from fastci_action.plan.without_gpus import names_devices
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines
from fastci_action.source.roles import is_test_code


def confirm_without_gpus(pool: WorkerPool, run: Run) -> Run:
    plan, results, recordings = run.plan, run.results, run.plan.recordings
    passed = {test for test in results.passes if results.of[test].simulated}
    new = passed - recordings.keys() if pool.project.may_fall_back else set()
    unrun = _not_run(plan.analysis.diffs, results.footprints) if new else {}
    gpu_free = (t for t in passed - new if t in recordings and not recordings[t].gpus)
    moved = {t for t in gpu_free if recordings[t].passes_on_cpu and results.of[t].activity.gpus}
    tests = ((passed & plan.on_cpu) | moved | (new if unrun else set())) - run.repeated
    if not tests or run.options.has_failed_fast(results):
        return run
    options = replace(run.options.for_retry(), simulated=False)
    if plan.analysis.impact.imports_at_risk and options.also_collected is not None:
        files = (each.case.path for each in recordings.values() if each.passes_on_cpu)
        options = replace(options, also_collected={*options.also_collected, *files})
    with pool.progress.stage("Running tests without GPUs too", len(tests)):
        on_cpu = run_tests(pool, plan.in_order(tests), options)
    results = results.with_retry(on_cpu).with_errors(*on_cpu.errors)

    def counts(test: str) -> bool:
        if test in new:
            return _is_owed_to(unrun, on_cpu.of[test], results.footprints.of[Actor("test", test)])
        return is_a_loss(on_cpu.of[test], recordings)

    results = results.updated({t: labelled(on_cpu.of[t]) for t in on_cpu.failures if counts(t)})
    return confirm_failures(pool, replace(run, results=results, repeated=run.repeated | tests))


def _not_run(diffs: Mapping[str, Diff], footprints: Footprints) -> dict[str, Lines]:
    """The new statements that no test has run, of edits that name a device."""
    found: dict[str, Lines] = {}
    for path in (path for path in diffs if not is_test_code(path)):
        ran = reduce(or_, (each.lines.get((path, "ran"), 0) for each in footprints.of.values()), 0)
        edits = filter(names_devices, diffs[path].edits)
        statements = (each for edit in edits for each in edit.new_statements)
        unrun = (s.header_lines for s in statements if s.kind != "silent" and not s.lines & ran)
        if lines := reduce(or_, unrun, 0):
            found[path] = lines
    return found


def _is_owed_to(lines: Mapping[str, Lines], failure: Result, footprint: Footprint) -> bool:
    """A new test may be for GPUs alone. Its failure without them counts if it met these lines."""
    has_met = any(lines[path] & ran for path, ran in footprint.ran.items() if path in lines)
    return has_met and not needs_gpu.found_no_gpu(failure.test.output)


def is_a_loss(failure: Result, recordings: Mapping[str, Recording]) -> bool:
    """A test may come to need a GPU in a suite whose other tests take one for granted."""
    is_for_gpus = any(each.fails_on_cpu for each in recordings.values())
    return not (is_for_gpus and needs_gpu.found_no_gpu(failure.test.output))


def labelled(failure: Result) -> Result:
    """So that nobody looks for it on a GPU."""
    message = f"{failure.test.message}\nIt fails only without a GPU."
    return replace(failure, test=structs.replace(failure.test, message=message))
