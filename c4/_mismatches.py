"""Says how the calls of one meeting differ, and finds the line at which that began."""

from collections.abc import Mapping
from typing import Literal

from c4 import _wording as say
from c4._agreement import disagreeing, unequal_splits
from c4._history import Loops, Slip, as_parted, find_newcomer, find_slip, loop_left
from c4._job import Job
from c4._records import Cohort, Diagnosis, Operation


def describe_mismatch(
    job: Job, meeting: dict[int, Operation], odd: tuple[int, ...], loops: Loops
) -> Diagnosis:
    culprit = meeting[odd[0]]
    if len({(op.name, op.arguments) for op in meeting.values()}) == 1:
        (sender, receiver), (sent, expected) = next(iter(unequal_splits(meeting).items()))
        message = (
            f"in the {say.call(culprit)}, rank {sender} sends {sent} elements to rank {receiver}, "
            f"which expects {expected}"
        )
        return Diagnosis("mismatch", odd, culprit.location, say.sentence(message))
    other = next(n for n, op in meeting.items() if disagreeing({odd[0]: culprit, n: op}))
    calls = {
        n: say.call(
            as_parted(op, meeting[other] if op.stack == culprit.stack else culprit), arguments=True
        )
        for n, op in meeting.items()
    }
    blamed = say.clauses({n: calls[n] for n in odd}, "called", "called")
    first, *rest = blamed + say.clauses(
        {n: call for n, call in calls.items() if n not in odd}, "called", "called"
    )
    message = f"{first} while {say.listed(rest)}"
    if slip := find_slip(job, culprit, (odd[0], other)):
        return after_slip(job, slip, "mismatch", odd, message)
    for gone, staying in (odd[0], other), (other, odd[0]):
        scene = job.ranks[gone], meeting[gone], meeting[staying]
        if loop := loop_left(*scene, loops):
            message += f"; rank {gone} left the loop at {loop} before rank {staying}"
            return Diagnosis("mismatch", odd, meeting[staying].location, say.sentence(message))
    stray = None if culprit.is_transfer else find_newcomer(job, culprit, (odd[0], other))
    if stray and stray.call.sequence < culprit.sequence:
        return after_slip(job, stray, "mismatch", odd, message)
    location = stray.location if stray and stray.rank in odd else culprit.location
    return Diagnosis("mismatch", odd, location, say.sentence(message))


def after_slip(
    job: Job, slip: Slip, kind: Literal["mismatch", "deadlock"], ranks: tuple[int, ...], end: str
) -> Diagnosis:
    met = as_parted(job.meetings[slip.call.channel, slip.call.sequence][slip.other], slip.call)
    message = (
        f"rank {slip.rank} called {say.call(slip.call, arguments=True)}, which rank {slip.other} "
        f"did not, so it met that rank's {say.call(met)}; out of step from there, {end}"
    )
    cohorts = job.cohorts(ranks, parted_at=slip.call)
    return Diagnosis(kind, ranks, slip.location, say.sentence(message), cohorts)


def describe_garbling(calls: Mapping[int, Operation]) -> Diagnosis:
    """For the ranks of one operation whose tensors NCCL would misread."""
    first = calls[min(calls)]
    message = (
        f"{say.ranks(calls)} gave the {say.call(first)} a tensor that is not contiguous; NCCL "
        "ignores strides, so on real GPUs the values would be wrong, with no error"
    )
    cohort = Cohort(tuple(sorted(calls)), f"calling {say.call(first)}", first.stack)
    return Diagnosis("mismatch", cohort.ranks, first.location, say.sentence(message), (cohort,))
