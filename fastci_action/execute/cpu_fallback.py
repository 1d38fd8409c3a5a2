"""Tells a test's own failure from a limit of the simulation, and what to try without GPUs.

Only a named limit excuses. Any other failure on simulated GPUs is a failure.
"""

from collections.abc import Container, Mapping
from dataclasses import replace

from fastci_action.evidence.model import Recording
from fastci_action.execute import needs_gpu
from fastci_action.execute.results import Result, Results


def is_inconclusive(result: Result, base: Recording | None) -> bool:
    """Whether it showed nothing with GPUs and might without, or the other way round."""
    if result.outcome == "failed":
        return result.is_unsupported and not result.has_cluster_fault
    return result.outcome != "passed" and (result.simulated or _passed(base))


def settled(
    first: Results, retried: Container[str], second: Results, base: Mapping[str, Recording]
) -> Results:
    """`second` are the results the other way, with simulated GPUs or without."""
    both = first.then(second)
    return both.updated(
        {
            test: of_both(first.of[test], result, base.get(test))
            if test in retried and test in second.of
            else of_one(result, base.get(test))
            for test, result in both.of.items()
        }
    )


def of_one(result: Result, base: Recording | None) -> Result:
    """A limit is no excuse for a test that passed on the base without using a GPU."""
    was_without = base and _passed(base) and not base.gpus
    return replace(result, needs_gpu=True) if result.is_unsupported and not was_without else result


def of_both(first: Result, second: Result, base: Recording | None) -> Result:
    first = of_one(first, base)
    if second.outcome == "passed":
        failure = first.test.message if first.test.outcome == "failed" else ""
        return replace(second, simulated_failure=failure)
    if second.outcome != "failed":
        return first
    message, output = second.test.message, second.test.output
    wants_gpu = needs_gpu.found_no_gpu(output) or needs_gpu.is_past_simulation(message, output)
    return first if wants_gpu and first.is_unsupported else of_one(second, base)


def _passed(recording: Recording | None) -> bool:
    return bool(recording and recording.outcome == "passed")
