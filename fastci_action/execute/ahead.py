"""Starts pytest while the change is still being analysed, and the plan made."""

from collections.abc import Collection
from dataclasses import replace

from fastci_action.change import ChangeAnalysis
from fastci_action.execute.collect import may_start_together
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.run import is_simulated
from fastci_action.project.machine import cores


class HeadStart:
    """Listens to the analysis of a change. Its `options` come to name the files that differ."""

    def __init__(self, pool: WorkerPool, options: RunOptions) -> None:
        self._pool, self.options = pool, options
        self._is_simulated = bool(pool.project.suite.simulated_gpus)

    def on_difference(self, paths: Collection[str], is_used: bool) -> None:
        project, tracing = self._pool.project, self.options.tracing
        changed = sorted({*tracing.changed, *(path for path in paths if path.endswith(".py"))})
        self.options = replace(self.options, tracing=replace(tracing, changed=changed))
        if not is_used or cores() < 2:
            return
        # Without simulation, a launcher may ask a scheduler for GPUs.
        if project.is_simulation_ready() if self._is_simulated else not project.suite.launcher:
            self._pool.start_spare(self.options, self._is_simulated)

    def on_collection(self) -> None:
        self._pool.start_collecting(self.options, self._is_simulated)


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
