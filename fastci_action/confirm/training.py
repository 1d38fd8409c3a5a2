"""Compares each result's training with the base's. What is new there may fail its test."""

from dataclasses import replace

from msgspec import structs

from fastci_action.compare import Base
from fastci_action.compare.matching import paired
from fastci_action.compare.model import Comparison
from fastci_action.compare.numerics import compare_numerics
from fastci_action.confirm.run import Run
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Result
from fastci_action.execute.run import run_tests

_SHARE_TO_REPEAT = 0.25  # of the time in tests


def compare_training(pool: WorkerPool, run: Run) -> Run:
    plan, results = run.plan, run.results.of
    base = Base(
        plan.recordings, plan.evidence.calibrations if plan.evidence else {}, plan.change.before
    )
    found = {
        test: base.compare(result, is_reduced=test in plan.workloads)
        for test, result in results.items()
        if result.activity.observation
        and result.outcome in ("passed", "failed")
        and not result.is_compared
    }
    run, unsteady = _repeat(pool, run, found)
    for test in unsteady:
        changes = tuple(each for each in found[test].changes or () if each.kind != "numerics")
        found[test] = structs.replace(found[test], numerics="unsteady", changes=changes)
    refused = pool.project.settings.fail_on
    judged = {test: _judged(results[test], each, refused) for test, each in found.items()}
    return replace(
        run, results=run.results.updated(judged), comparisons={**run.comparisons, **found}
    )


def _repeat(pool: WorkerPool, run: Run, found: dict[str, Comparison]) -> tuple[Run, list[str]]:
    """Which differ from themselves too. Unless a verdict hangs on it, the quickest are tried."""
    results = run.results.of
    changed = [
        test for test, each in found.items() if each.numerics == "changed" and not each.new_faults
    ]
    changed = [test for test in changed if results[test].outcome == "passed"]
    left, tests = _SHARE_TO_REPEAT * sum(each.test.seconds for each in results.values()), set[str]()
    for test in sorted(changed, key=lambda test: results[test].test.seconds):
        left -= results[test].test.seconds
        if not tests or left >= 0 or "numerics" in pool.project.settings.fail_on:
            tests.add(test)
    if not tests:
        return run, []
    options = replace(run.options.for_retry(), repeats_seeds=True, is_shown=False)
    with pool.progress.stage(
        "Running tests again, to see whether their numerics repeat", len(tests)
    ):
        again = run_tests(pool, run.plan.in_order(tests), options, run.plan.workloads)

    def differs(test: str) -> bool:
        pairs = paired(
            results[test].activity.observation.whole, again.of[test].activity.observation
        )
        return compare_numerics(list(pairs.values()))[0] == "changed"

    unsteady = [test for test in tests.intersection(again.passes) if differs(test)]
    return replace(run, results=run.results.with_retry(again)), unsteady


def _judged(result: Result, comparison: Comparison, refused: tuple[str, ...]) -> Result:
    diagnoses = *result.activity.diagnoses, *comparison.new_faults
    result = replace(
        result, activity=replace(result.activity, diagnoses=diagnoses), is_compared=True
    )
    change = next((each for each in comparison.changes or () if each.kind in refused), None)
    if not change or result.outcome == "failed":
        return result
    where = f" at {change.location}" * bool(change.location)
    message = f"A change of {change.kind}{where}, which fail-on forbids: {change.message}"
    return replace(
        result, test=structs.replace(result.test, message=message), has_refused_change=True
    )
