"""Tells a test's own failure from a limit of the simulation, and what to try without GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fastci_action.evidence.model import Recording
from fastci_action.execute import needs_gpu
from fastci_action.execute.event_log import Result


@dataclass(frozen=True)
class Excuses:
    """Only a named limit excuses. Any other failure on simulated GPUs is a failure."""

    recordings: Mapping[str, Recording]

    def is_doubtful(self, result: Result) -> bool:
        """Whether it showed nothing with GPUs and might without, or the other way round."""
        if result.outcome == "failed":
            return result.met_limit and not result.has_cluster_fault
        return result.outcome != "passed" and (result.simulated or self._passed(result.test.id))

    def of_one(self, result: Result) -> Result:
        """A limit is no excuse for a test that passed on the base without using a GPU."""
        test = result.test.id
        was_without = self._passed(test) and not self.recordings[test].gpus
        return replace(result, needs_gpu=result.met_limit and not was_without)

    def of_both(self, first: Result, second: Result) -> Result:
        """Of a test that was tried with simulated GPUs and without."""
        first = self.of_one(first)
        if second.outcome == "passed":
            failure = first.test.message if first.test.outcome == "failed" else ""
            return replace(second, simulated_failure=failure)
        if second.outcome != "failed":
            return first
        words = second.test.message, second.test.output
        wants_gpu = needs_gpu.found_no_gpu(second.test.output) or needs_gpu.is_past_simulation(
            *words
        )
        return first if wants_gpu and first.met_limit else self.of_one(second)

    def _passed(self, test: str) -> bool:
        return test in self.recordings and self.recordings[test].outcome == "passed"
