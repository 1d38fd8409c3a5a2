"""Of the failures of a run in full, those that a pull request would have let through."""

from dataclasses import replace

from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests
from fastci_action.plan.reductions import Reductions


def escapes(
    pool: WorkerPool, reductions: Reductions, results: Results, options: RunOptions
) -> frozenset[str]:
    passed = set(results.passes)
    pruned = frozenset(t for t in results.failures if reductions.stand_ins.get(t) in passed)
    reduced = (t for t in results.failures if t in reductions.workloads and t not in pruned)
    cases = [options.recordings[test].case for test in reduced]
    options = replace(options.for_retry(), is_shown=False)
    return pruned.union(run_tests(pool, cases, options, reductions.workloads).passes)
