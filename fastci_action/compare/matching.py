"""Pairs the base's jobs and parameters with the head's."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fastci_action.evidence.training import Job, Parameter, Step, Training
from fastci_action.execute.observation import Course, Observation

# From the surest. A layer may be renamed, or take the name of another as one is put before it.
_KEYS: tuple[Callable[[Parameter], object], ...] = (
    lambda each: (each.name, each.shape, each.start),
    lambda each: (each.shape, each.start),
    lambda each: (each.name, each.shape),
)


class Pair(NamedTuple):
    base: Job
    head: Job
    course: Course
    parameters: dict[int, int]  # the head's for each of the base's that has one

    def steps(self) -> list[tuple[Step, Step]]:
        ours = {step.number: step for step in self.head.steps}
        return [(step, ours[step.number]) for step in self.base.steps if step.number in ours]

    def name_of(self, index: int) -> str:
        parameter = self.head.parameters[index]
        return parameter.name or f"a parameter of shape {list(parameter.shape)}"


def paired(base: Training, head: Observation) -> dict[int, Pair]:
    """By the place of the base's job."""
    ours = {
        (job.rank, job.ordinal): (job, course)
        for job, course in zip(head.whole.jobs, head.courses, strict=True)
    }
    return {
        place: Pair(job, *found, _matched(job.parameters, found[0].parameters))
        for place, job in enumerate(base.jobs)
        if job.steps and (found := ours.get((job.rank, job.ordinal)))
    }


def _matched(base: dict[int, Parameter], head: dict[int, Parameter]) -> dict[int, int]:
    matches: dict[int, int] = {}
    for key in _KEYS:
        free, taken = defaultdict(list), set(matches.values())
        for index in sorted(head.keys() - taken, reverse=True):
            free[key(head[index])].append(index)
        for index in sorted(base.keys() - matches.keys()):
            candidates = free[key(base[index])]
            if candidates:
                matches[index] = candidates.pop(
                    candidates.index(index) if index in candidates else -1
                )
    return matches
