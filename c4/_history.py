"""Finds the call at which two ranks fell out of step.

Operations match by order, so a rank that skips one call stalls the job at a later one. Source
lines decide nothing about whether there is a fault; they only say where it began.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from c4._job import Job
from c4._records import Operation, Rank

Loops = Callable[[str], set[str]]  # the locations of the loops around a location
_Key = tuple[Hashable, Hashable]  # what was called, and from where

_LONGEST_SLIP = 64
_CALLS_KEPT = 2000
# Whole stacks tell apart the uses of one helper, but may also differ for no fault of the ranks.
_DEPTHS = None, 2, 1


@dataclass(frozen=True)
class Slip:
    """`rank` made `call`, and `other` did not. Their later calls met the wrong partners."""

    rank: int
    other: int
    call: Operation  # its `caller` is the line that is to blame, if that is not its own
    location: str | None


def calls_until(rank: Rank, last: Operation) -> list[Operation]:
    """The rank's operations on the channel of `last`, as far as the place of `last`."""
    return [
        op for op in rank.operations if op.channel == last.channel and op.sequence <= last.sequence
    ]


def find_slip(job: Job, last: Operation, ranks: tuple[int, int]) -> Slip | None:
    """For two ranks that do not get past the place of `last`: an earlier call that only one made.

    Ranks may rightly make one call from different lines. So the sign of a slip is that one rank's
    last call is one that the other has made already, and that their histories agree better when
    shifted by so much.
    """
    if last.is_transfer:  # its two ends are different lines, so histories cannot be aligned
        return None
    calls = _common_past({number: calls_until(job.ranks[number], last) for number in ranks}, last)
    for depth in _DEPTHS:
        keys = {number: [_key(op, depth) for op in ops] for number, ops in calls.items()}
        shifts = [
            (*shift, behind, ahead)
            for behind, ahead in (ranks, ranks[::-1])
            for shift in _shifts(keys[behind], keys[ahead])
        ]
        if shifts:
            _, place, behind, ahead = min(shifts)
            if keys[behind][place] != keys[ahead][place]:
                return _blame(job, behind, ahead, calls[behind][place])
            return None  # the same loop, which one of them has gone round more often
    return None


def find_newcomer(job: Job, last: Operation, ranks: tuple[int, int]) -> Slip | None:
    """Since the ranks last called from one line: the first new call that met one of routine."""
    calls = _common_past({number: calls_until(job.ranks[number], last) for number in ranks}, last)
    sites = [[tuple(_lines(op)) for op in pair] for pair in zip(*calls.values(), strict=False)]
    together = max((at for at, (ours, theirs) in enumerate(sites) if ours == theirs), default=-1)
    seen: set[tuple[str, ...]] = set()
    for at, pair in enumerate(sites):
        is_new = [site not in seen for site in pair]
        if at > together and sum(is_new) == 1:
            rank, other = ranks if is_new[0] else ranks[::-1]
            return _blame(job, rank, other, calls[rank][at])
        seen.update(pair)
    return None


def is_routine(rank: Rank, call: Operation) -> bool:
    """Whether the rank has made a call from the same lines before."""
    return any(_lines(op) == _lines(call) for op in calls_until(rank, call)[:-1])


def as_parted(call: Operation, other: Operation) -> Operation:
    """With the line at which its stack parts from the other's as its caller."""
    pairs = zip(reversed(_lines(call)), reversed(_lines(other)), strict=False)
    line = next((ours for ours, theirs in pairs if ours != theirs), call.location)
    return call if line == call.location else replace(call, caller=line)


def _common_past(calls: dict[int, list[Operation]], last: Operation) -> dict[int, list[Operation]]:
    """From the earliest place since which none is missing: a dump keeps only the latest."""
    known = set.intersection(*({op.sequence for op in ops} for ops in calls.values()))
    start = last.sequence
    while start - 1 in known and last.sequence - start < _CALLS_KEPT:
        start -= 1
    return {number: [op for op in ops if op.sequence >= start] for number, ops in calls.items()}


def _blame(job: Job, rank: int, other: int, call: Operation) -> Slip:
    """Where both ranks use one helper, the fault is in the line that only one called it from."""
    earlier = calls_until(job.ranks[rank], call)[-2:-1]
    shared = {line for op in (*job.ranks[other].operations, *earlier) for line in _lines(op)}
    location = next((line for line in _lines(call) if line not in shared), call.location)
    if location != call.location:
        call = replace(call, caller=location)
    return Slip(rank, other, call, location)


def _shifts(behind: Sequence[_Key], ahead: Sequence[_Key]) -> Iterator[tuple[int, int]]:
    """(cost, place) for each number of extra calls that beats taking the histories as they met."""
    last = len(behind) - 1
    if len(behind) < len(ahead):
        return
    as_met = [0, *accumulate(map(_distance, behind, [*ahead, (None, None)]))]
    for extra in range(1, min(last, _LONGEST_SLIP) + 1):
        if behind[last] == ahead[last - extra]:
            pairs = map(_distance, reversed(behind[extra:]), ahead[last - extra :: -1])
            shifted = [*accumulate(pairs)][::-1]
            costs = {at: as_met[at] + extra + cost for at, cost in enumerate(shifted)}
            place = min(reversed(costs), key=costs.__getitem__)
            if costs[place] < as_met[-1]:
                yield costs[place], place


def _distance(ours: _Key, theirs: _Key) -> int:
    return 0 if ours == theirs else 1 if ours[0] == theirs[0] else 2


def _key(op: Operation, depth: int | None) -> _Key:
    return (op.name, op.arguments), tuple(_lines(op)[:depth])


def _lines(op: Operation) -> list[str]:
    """The project's lines that led to it, from the innermost."""
    lines = [frame.rpartition(" in ")[0] for frame in reversed(op.stack)]
    if op.location in lines:
        return lines[lines.index(op.location) :]
    return [line for line in (op.location, op.caller) if line]


def loop_left(gone: Rank, went_to: Operation, call: Operation, loops: Loops) -> str | None:
    """For two calls that met: a loop that one rank has left, while the other goes on in it."""
    if all(op.location != call.location for op in calls_until(gone, went_to)[:-1]):
        return None
    return min(_loops_of(call, loops) - _loops_of(went_to, loops), default=None)


def _loops_of(op: Operation, loops: Loops) -> set[str]:
    return {loop for line in _lines(op) for loop in loops(line)}
