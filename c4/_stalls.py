"""Follows chains of waiting through a snapshot of a stalled job.

Unlike a live job's records, a snapshot does not say where a rank is blocked. It shows the queue of
operations that the rank's host issued and its GPU has not finished, and may lack some ranks. The
graph leads from ranks to operations and on to ranks, so its size is linear in the job's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx

from c4 import _wording as say
from c4._records import Cohort, Diagnosis, Operation, Stack, State


@dataclass(eq=False)
class Stall:
    """An operation that some of its members have issued and not finished."""

    calls: dict[int, Operation] = field(default_factory=dict)
    order: dict[int, int] = field(default_factory=dict)  # rises along each rank's queue
    absent: Collection[int] = ()  # members that have not issued it
    unknown: Collection[int] = ()  # members of which there is no record
    label: str = ""  # tells the operation from others of its name

    def add(self, rank: int, call: Operation, order: int) -> None:
        self.calls[rank], self.order[rank] = call, order

    @property
    def call(self) -> Operation:
        return next(iter(self.calls.values()))

    @property
    def name(self) -> str:
        return say.call(self.call) + self.label


class Snapshot:
    """`dead` are the ranks whose queues say nothing, because their GPUs no longer report."""

    def __init__(self, stalls: Sequence[Stall], dead: Collection[int] = ()) -> None:
        self._stalls, self._dead = stalls, dead
        self._front: dict[int, Stall] = {}
        for stall in stalls:
            for rank, order in stall.order.items():
                if order < self._front.setdefault(rank, stall).order[rank]:
                    self._front[rank] = stall
        self._behind = {(stall.call.group, rank) for stall in stalls for rank in stall.absent}
        self._graph: nx.DiGraph[int | Stall] = nx.DiGraph()
        for stall in stalls:
            waiting, awaited = self._waits(stall)
            if waiting and awaited:
                self._graph.add_edges_from((rank, stall) for rank in waiting)
                self._graph.add_edges_from((stall, rank) for rank in awaited)

    def _waits(self, stall: Stall) -> tuple[Collection[int], Collection[int]]:
        alive = [rank for rank in stall.calls if rank not in self._dead]
        if stall.absent:
            return alive, stall.absent
        arrived = {rank for rank in alive if stall.order[rank] == self._front[rank].order[rank]}
        if held_up := stall.calls.keys() - arrived:
            return arrived, held_up
        # A lost record must not excuse a rank that is known to lag in this very group.
        return [r for r in arrived if (stall.call.group, r) not in self._behind], stall.unknown

    def causes(self, explained: Collection[int] = ()) -> list[Diagnosis]:
        """The ends of the chains of waiting, but for those that end in `explained` ranks."""
        unknown = {rank for stall in self._stalls for rank in stall.unknown}
        ends = [
            sorted(node for node in end if isinstance(node, int))
            for end in nx.attracting_components(self._graph)
        ]
        cycles = [end for end in ends if self._graph.out_degree(end[0])]
        last = {end[0] for end in ends if not self._graph.out_degree(end[0])}
        found = [self._deadlock(c) for c in sorted(cycles) if set(c).isdisjoint(explained)]
        found += self._hangs(last - unknown - set(explained))
        if found or explained:
            return found
        return self._hangs(last, "left no record, and probably ")

    def blocked(self) -> list[Stall]:
        """The operations at which every member has arrived, so that only the network is left."""
        return [
            stall
            for stall in self._stalls
            if not stall.absent
            and all(stall.order[rank] == self._front[rank].order[rank] for rank in stall.calls)
        ]

    def missed(self, rank: int) -> Stall:
        """The first operation at which others wait for `rank`."""
        stalls = [node for node in self._graph.predecessors(rank) if isinstance(node, Stall)]
        return min(stalls, key=lambda stall: (stall.call.is_transfer, min(stall.order.values())))

    def front(self, rank: int) -> Stall | None:
        """The oldest unfinished operation of `rank`, which is where its GPU stands."""
        return self._front.get(rank)

    def cohorts(
        self, culprits: Collection[int], stack_of: Callable[[int], Stack] = lambda _: ()
    ) -> tuple[Cohort, ...]:
        """What the culprits and all who have a queue are doing. The culprits come first."""
        blamed, alike = set(culprits), defaultdict(list)
        for rank in sorted(blamed | self._front.keys(), key=lambda r: (r not in blamed, r)):
            front = self.front(rank)
            doing = (
                f"waiting in {say.call(front.calls[rank])}"
                if front
                else "past its last recorded operation"
            )
            state: State = "waiting" if front else "running"
            alike[rank in blamed, doing, stack_of(rank), state].append(rank)
        return tuple(
            Cohort(tuple(ranks), doing, stack, self._awaited_by(ranks), state)
            for (_, doing, stack, state), ranks in alike.items()
        )

    def _awaited_by(self, ranks: list[int]) -> tuple[int, ...]:
        stalls = {stall for rank in ranks for stall in self._graph.succ.get(rank, ())}
        awaited = {rank for stall in stalls for rank in self._graph.successors(stall)}
        return tuple(sorted(rank for rank in awaited if isinstance(rank, int)))

    def _hangs(self, culprits: Iterable[int], doubt: str = "") -> list[Diagnosis]:
        alike: dict[tuple[str, str], dict[int, Stall]] = defaultdict(dict)
        for rank in sorted(culprits):
            stall = self.missed(rank)
            alike[stall.name, self._last_seen(rank)][rank] = stall
        found = []
        for (name, last_seen), missed in alike.items():
            waiting = {r for stall in set(missed.values()) for r in stall.calls} - missed.keys()
            call = missed[min(missed)].call
            verb = "matched" if call.is_transfer else "reached"
            cause = f"{say.ranks(missed)} {doubt}never {verb} the {name}"
            message = say.sentence(f"{cause}, {say.where(waiting)}{last_seen}")
            found.append(Diagnosis("hang", tuple(missed), call.location, message))
        return found

    def _last_seen(self, rank: int) -> str:
        if not (front := self.front(rank)):
            return ""
        why = ", and others have finished what it holds open" if rank in self._dead else ""
        return f"; the GPU got no further than the {say.call(front.calls[rank])}{front.label}{why}"

    def _deadlock(self, cycle: list[int]) -> Diagnosis:
        awaited = {}
        for rank in cycle:
            stalls = [node for node in self._graph.successors(rank) if isinstance(node, Stall)]
            awaited[rank] = min(stalls, key=lambda stall: stall.order[rank])
        calls = {rank: say.call(each.calls[rank]) + each.label for rank, each in awaited.items()}
        location = awaited[cycle[0]].calls[cycle[0]].location
        return Diagnosis("deadlock", tuple(cycle), location, say.cycle(calls))


def describe_blocked(stalls: Sequence[Stall], advice: str) -> Diagnosis:
    members = sorted({rank for stall in stalls for rank in stall.calls})
    first = stalls[0]
    message = f"{say.ranks(members)} entered the {first.name}, and none finished it; {advice}"
    return Diagnosis("hang", tuple(members), first.call.location, say.sentence(message))
