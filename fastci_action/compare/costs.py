"""What a test now spends that it did not: collectives, GPU memory, and waits of the host."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

import cluster_model
from fastci_action.compare.matching import Pair
from fastci_action.compare.model import Difference
from fastci_action.evidence.training import Job, Line, Training
from fastci_action.execute.observation import Observation
from fastci_action.support.text import plural, size

_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 4096  # of a higher peak
_LEAST_RISES = 3


def traffic(
    base: Training, head: Observation, pairs: Sequence[Pair], set_up: Container[Line]
) -> Iterator[Difference]:
    """`set_up` are lines that run once in a process, in whichever test comes first."""
    ours = {
        line: each
        for line, each in head.whole.traffic.items()
        if line in base.traffic or line not in set_up
    }
    was, now = (
        [sum(each[n] for each in side.values()) for n in (0, 1)] for side in (base.traffic, ours)
    )
    measure = int(now[1] > was[1])  # bytes, or else the count
    if now[measure] <= was[measure]:
        return
    line = max(ours, key=lambda each: ours[each][measure] - base.traffic.get(each, (0, 0))[measure])
    location = next(each.location for each in head.collectives if head.line(each.location) == line)
    # A collective that is under way may be counted on either side of a step.
    steps = [(a, b) for pair in pairs[:1] for a, b in pair.steps()]
    is_more = [
        (b.collectives, b.moved_bytes)[measure] > (a.collectives, a.moved_bytes)[measure]
        for a, b in steps
    ]
    step = next((b.number for n, (_, b) in enumerate(steps) if all(is_more[n:])), None)
    message = (
        f"{plural(now[0], 'collective')} of {size(now[1])} in all, against {was[0]:,} of "
        f"{size(was[1])} on the base{f', from step {step}' * bool(step)}. This line has "
        f"{ours[line][0]:,}, against {base.traffic.get(line, (0, 0))[0]:,}."
    )
    ratio = now[measure] / was[measure] if was[measure] else None
    yield Difference("traffic", location, step, message, ratio)


def memory(
    base: Training, head: Observation, pairs: Sequence[Pair], peak: int, set_up: int
) -> Iterator[Difference]:
    """`set_up` is as much as fixtures may take, in whichever test comes first."""
    yield from _other_gpus(base, head)
    for pair in pairs:
        rise, before = _rise(pair.head), _rise(pair.base)
        if rise and (not before or rise[1] > 2 * before[1]):
            last = pair.course.last_samples[pair.head.steps[-1].number]
            message = (
                f"Simulated GPU memory grows by {size(rise[1])} in each step from step {rise[0]} "
                "to the last."
            )
            yield Difference("memory", last.growth_location or last.location, rise[0], message)
            return
    allowed = base.peak_bytes + set_up
    if peak > allowed + max(_NOTABLE_SHARE * allowed, _NOTABLE_BYTES) and head.courses:
        fullest = max(head.courses, key=lambda course: max(each.memory for each in course.samples))
        steps = (b.number for pair in pairs for a, b in pair.steps() if b.memory > a.memory)
        message = (
            f"The peak of simulated GPU memory is {size(peak)}, against {size(base.peak_bytes)} "
            "on the base."
        )
        ratio = peak / base.peak_bytes if base.peak_bytes else None
        location = fullest.samples[-1].peak_location
        yield Difference("memory", location, min(steps, default=None), message, ratio)


def host_waits(head: Observation, pairs: Sequence[Pair]) -> Iterator[Difference]:
    for pair in pairs:
        steps = [each for each in pair.steps() if each[0].number <= cluster_model.EVERY_STEP_UP_TO]
        if not steps:
            continue
        was, now = (Counter(each.waits) for each in steps[-1])
        # The first forward pass comes before the count begins.
        if now.total() - was.total() < max(len(steps) - 1, 1):
            continue
        line = (now - was).most_common(1)[0][0]
        waits = pair.course.last_samples[steps[-1][1].number].waits
        location = next(each for each in waits if head.line(each) == line) or None
        step = next(b.number for a, b in steps if b.waits.get(line, 0) > a.waits.get(line, 0))
        message = (
            f"The host waits for the GPU {now.total() / len(steps):.3g} times a step, against "
            f"{was.total() / len(steps):.3g} on the base, from step {step}."
        )
        ratio = now.total() / was.total() if was else None
        yield Difference("host-sync", location, step, message, ratio)
        return


def _other_gpus(base: Training, head: Observation) -> Iterator[Difference]:
    counts: dict[int, int] = {}
    for job in base.jobs:
        counts[job.rank] = max(counts.get(job.rank, 0), job.gpus)
    for job, course in zip(head.whole.jobs, head.courses, strict=True):
        gpus = course.samples[-1].gpus
        if len(counts) > 1 and job.gpus > counts.get(job.rank, job.gpus):
            stray = next(gpu for gpu in reversed(gpus) if gpu != job.rank)
            step = next((each.step for each in course.samples if stray in each.gpus), None)
            message = (
                f"Rank {job.rank} uses GPU {stray} too. On a real one that costs a CUDA context, "
                "of hundreds of megabytes."
            )
            yield Difference("memory", gpus[stray], step if job.steps else None, message)
            return


def _rise(job: Job) -> tuple[int, float] | None:
    """If memory rises up to the last step: from which, and by how much in each."""
    rises = []
    for earlier, later in reversed(list(pairwise(job.steps))):
        if later.memory <= earlier.memory:
            break
        rises.append(
            (later.number, (later.memory - earlier.memory) / (later.number - earlier.number))
        )
    return (rises[-1][0], rises[0][1]) if len(rises) >= _LEAST_RISES else None
