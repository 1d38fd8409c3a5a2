"""Tells a test's own failure from the simulation's, and which tests to try without GPUs too."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fastci_action.evidence.model import Recording
from fastci_action.execute import limits
from fastci_action.execute.transcript import Result


@dataclass(frozen=True)
class Excuses:
    recordings: Mapping[str, Recording]
    is_recording: bool

    def is_doubtful(self, result: Result) -> bool:
        """Whether it might pass with GPUs if it had none, or the other way round."""
        test = result.test.id
        if result.outcome != "failed":
            return result.outcome != "passed" and (result.simulated or self._passed(test))
        works_on_gpus = (
            self._passed(test) and self.recordings[test].simulated and not result.met_limit
        )
        return result.simulated and not result.has_cluster_fault and not works_on_gpus

    def of_one(self, result: Result) -> Result:
        is_numeric = result.activity.gpus and limits.differs_in_numbers(result.test.message)
        needs_gpu = self._met_limit(result) or bool(is_numeric and self._is_excused(result))
        return replace(result, needs_gpu=needs_gpu)

    def of_both(self, first: Result, second: Result) -> Result:
        """Of a test that was tried with simulated GPUs and without."""
        failure = first.test.message if first.outcome == "failed" else ""
        if second.outcome == "passed":
            return replace(second, simulated_failure=failure)
        is_limited, words = self._met_limit(first), (second.test.message, second.test.output)
        wants_gpu = second.outcome == "skipped" or (
            (is_limited or first.outcome == "failed")
            and (limits.found_no_gpu(second.test.output) or limits.is_past_simulation(*words))
        )
        if second.outcome == "failed" and not wants_gpu and (is_limited or not failure):
            return second
        return replace(first, needs_gpu=is_limited or (wants_gpu and self._is_excused(first)))

    def of_unmatched(self, result: Result) -> Result:
        """Of a doubtful test that was not even collected the other way."""
        return replace(result, needs_gpu=self._met_limit(result) or self._is_excused(result))

    def _met_limit(self, result: Result) -> bool:
        """It is no excuse for a test that passed on the base without using a GPU."""
        test = result.test.id
        return result.met_limit and not (self._passed(test) and not self.recordings[test].gpus)

    def _is_excused(self, result: Result) -> bool:
        """A failure is the simulation's if the test has never passed on it."""
        recording = self.recordings.get(result.test.id)
        before = recording.outcome if recording else None
        is_first_sight = self.is_recording and before not in ("passed", "failed")
        return result.outcome == "failed" and (before == "needs-gpu" or is_first_sight)

    def _passed(self, test: str) -> bool:
        return test in self.recordings and self.recordings[test].outcome == "passed"
