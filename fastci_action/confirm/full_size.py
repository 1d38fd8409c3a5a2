"""Runs at full size the reduced tests whose result may be owed to their size."""

from dataclasses import replace

from fastci_action.confirm.run import Run
from fastci_action.evidence.model import Actor
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.run import run_tests
from fastci_action.reduce import gave_the_same


def confirm_at_full_size(pool: WorkerPool, run: Run) -> Run:
    """A diagnosis stands. Any other failure is in doubt, as is a pass with other values."""
    plan, results = run.plan, run.results.of
    reduced = plan.workloads.keys() & results.keys()
    failed = {
        t for t in reduced if results[t].outcome != "passed" and not results[t].has_cluster_fault
    }
    passed = (test for test in reduced - run.compared if results[test].outcome == "passed")
    doubted = failed.union(test for test in passed if not _gave_the_same(test, run))
    run = replace(run, compared=run.compared | reduced)
    if not doubted:
        return run
    tests = doubted.union(plan.sharing.predecessors({t: plan.reasons[t] for t in doubted}))
    with pool.progress.stage("Running at full size after all", len(tests)):
        cases = [case for case in plan.cases if case.id in tests]
        full = run_tests(pool, cases, replace(run.options.for_retry(), repeats_seeds=True))
    return replace(
        run,
        plan=plan.at_full_size(full.of),
        results=run.results.with_retry(full, accepted=[t for t in full.of if t in plan.reasons]),
        miscalibrated=run.miscalibrated | failed.intersection(full.passes),
    )


def _gave_the_same(test: str, run: Run) -> bool:
    assert run.plan.evidence
    values = run.results.footprints.of[Actor("test", test)].values
    return gave_the_same(run.plan.evidence.calibrations[test], values, run.plan.reasons[test])
