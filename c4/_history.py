"""Finds the call at which two ranks fell out of step.

Operations match by order, so a rank that skips one call stalls the job at a later one. Source
lines decide nothing about whether there is a fault; they only say where it began.
"""

from collections.abc import Callable

from c4._records import Operation, Rank

Loops = Callable[[str], set[str]]  # the locations of the loops around a location


def calls_until(rank: Rank, last: Operation) -> list[Operation]:
    """The rank's operations on the channel of `last`, as far as the place of `last`."""
    return [
        op for op in rank.operations if op.channel == last.channel and op.sequence <= last.sequence
    ]


def surplus(longer: list[Operation], shorter: list[Operation]) -> Operation:
    """The latest call in `longer` that `shorter` lacks, when the two are aligned at their ends."""
    by_line = _unaligned(longer, shorter, lambda op: op.location)
    # Callers tell apart the uses of one helper, but may also differ for no fault of the ranks.
    by_caller = _unaligned(longer, shorter, lambda op: (op.location, op.caller))
    return by_caller if by_caller.location == by_line.location else by_line


def _unaligned(
    longer: list[Operation], shorter: list[Operation], key: Callable[[Operation], object]
) -> Operation:
    for ours, theirs in zip(reversed(longer), reversed(shorter), strict=False):
        if key(ours) != key(theirs):
            return ours
    return longer[max(len(longer) - len(shorter) - 1, 0)]


def slip(first: list[Operation], second: list[Operation]) -> Operation | None:
    """For histories that end in a mismatch: an earlier call that only one of them made."""
    if [op.location for op in first[:-1]] == [op.location for op in second[:-1]]:
        return None
    for behind, ahead in (first, second), (second, first):
        if len(ahead) > 1 and behind[-1].location == ahead[-2].location != ahead[-1].location:
            return surplus(behind, ahead[:-1])
    return None


def loop_left(
    gone: Rank, went_to: Operation, staying: Rank, call: Operation, loops: Loops
) -> str | None:
    """For two calls that met: a loop that one rank has left, while the other goes on in it."""
    if all(op.location != call.location for op in calls_until(gone, went_to)[:-1]):
        return None
    return min(_loops_of(staying, call, loops) - _loops_of(gone, went_to, loops), default=None)


def _loops_of(rank: Rank, op: Operation, loops: Loops) -> set[str]:
    frames = [frame.rpartition(" in ")[0] for frame in rank.stack if rank.awaited == op]
    return {loop for place in {op.location, op.caller, *frames} if place for loop in loops(place)}
