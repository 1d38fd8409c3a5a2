"""Gives each of a run's failures its blame, until one is confirmed."""

from dataclasses import replace

from fastci_action.confirm.retry import confirm
from fastci_action.confirm.run import Run
from fastci_action.execute.pool import WorkerPool
from fastci_action.select import Reason

_IN_PASSING = Reason("unsure", "it ran before a failure that was being confirmed")


def confirm_failures(pool: WorkerPool, run: Run) -> Run:
    results, findings = confirm(
        pool, run.plan.cases, run.results, run.options, run.findings, is_whole=run.plan.is_whole
    )
    allowed = pool.project.settings.allow_failures
    tolerated = frozenset(test for test, each in findings.items() if each.blame in allowed)
    more = findings.keys() - run.findings.keys() - run.plan.to_run
    run = replace(
        run, results=results, findings=findings, options=replace(run.options, tolerated=tolerated)
    )
    if not more:
        return run
    return run.with_more(dict.fromkeys(more, _IN_PASSING)).with_other_shards_failures()
