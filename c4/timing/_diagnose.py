"""Sorts a job's timings into C4D's four syndromes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from c4._stalls import Snapshot, Stall, describe_blocked
from c4.timing._connections import broken_connections, slow_connections
from c4.timing._records import Fault, Probe, Suspect, Timed, Transfer, Work
from c4.timing._stragglers import stragglers

_PROBE_BYTES = 1 << 20


def diagnose_timing(
    calls: Sequence[Timed],
    transfers: Sequence[Transfer] = (),
    *,
    probe: Probe | None = None,
    stages: Mapping[int, int] | None = None,
) -> list[Fault]:
    """The faults in a job, hangs first. Both records are in the order in which things happened.

    An unfinished call counts as hung, so pass those only once the job has stalled. `stages` gives
    each rank's pipeline stage: ranks are compared within it.
    """
    ranks = {call.rank for call in calls} | {r for sent in transfers for r in sent[:2]}
    return [
        *_hangs(calls, transfers, ranks, probe),
        *stragglers(_work(calls), stages),
        *slow_connections(transfers, ranks, probe),
    ]


def _work(calls: Sequence[Timed]) -> Iterator[Work]:
    """A rank works from the end of one collective until it enters the next."""
    free_since: dict[int, float] = {}
    hung = min((call.step for call in calls if call.finished is None), default=math.inf)
    for rank, step, _, entered, finished in calls:
        if finished is not None and step < hung:
            since = free_since.get(rank, entered)
            yield Work(rank, step, entered - since)
            free_since[rank] = max(since, finished)


def _hangs(
    calls: Sequence[Timed],
    transfers: Sequence[Transfer],
    ranks: Collection[int],
    probe: Probe | None,
) -> list[Fault]:
    snapshot = Snapshot(_stalls(calls))
    blocked = snapshot.blocked()
    stuck = [sent for sent in transfers if math.isinf(sent.seconds)]
    if probe and not stuck:
        tests = [probe(*pair, _PROBE_BYTES) for stall in blocked for pair in _ring(stall)]
        stuck = [sent for sent in tests if math.isinf(sent.seconds)]
    faults = broken_connections(stuck, ranks, probe)
    if blocked:
        found = describe_blocked(blocked, "the network between them is the likely cause")
        faults = [
            replace(fault, diagnosis=replace(fault.diagnosis, location=found.location))
            for fault in faults
        ] or [Fault("communication hang", (), math.inf, found)]
    for found in snapshot.causes(explained={rank for stall in blocked for rank in stall.calls}):
        gpus = tuple(Suspect("gpu", (rank,)) for rank in found.ranks if found.kind == "hang")
        found = replace(found, cohorts=snapshot.cohorts(found.ranks))
        faults.append(Fault("non-communication hang", gpus, math.inf, found))
    return faults


def _stalls(calls: Sequence[Timed]) -> list[Stall]:
    if all(call.finished is not None for call in calls):
        return []
    stalls: dict[object, Stall] = defaultdict(Stall)
    entered = defaultdict(set)
    for order, (rank, _, op, _, finished) in enumerate(calls):
        # The members of a collective follow from its group, and are slow to hash.
        key: object = op.group, op.is_transfer and op.members, op.sequence
        entered[key].add(rank)
        if finished is None:
            stalls[key].add(rank, op, order)
    for key, stall in stalls.items():
        stall.absent = set(stall.call.members) - entered[key]
    return list(stalls.values())


def _ring(stall: Stall) -> Iterator[tuple[int, int]]:
    members = stall.call.members
    return zip(members, members[1:] + members[:1], strict=True)
