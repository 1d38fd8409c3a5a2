"""Starts pytest on a spare core while the plan is still being made."""

from fastci_action.change import ChangeAnalysis
from fastci_action.execute.collect import may_start_together
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.run import is_simulated
from fastci_action.project.machine import cores


def start_ahead(pool: WorkerPool, analysis: ChangeAnalysis, options: RunOptions) -> None:
    """If the tests that the change reaches will all run in one pytest, whatever the plan."""
    project, evidence = pool.project, analysis.evidence
    known = (analysis.recordings.get(test) for test in analysis.impact.reasons)
    reached = [each for each in known if each and each.outcome != "needs-gpu"]
    ways = {is_simulated(each.case, project, options) for each in reached}
    if not evidence or len(ways) != 1 or cores() < 2:
        return
    is_short = sum(each.seconds for each in reached) < 2 * evidence.snapshot.startup_seconds
    if is_short or not may_start_together(project, evidence):
        pool.start_ahead(options, ways.pop())
