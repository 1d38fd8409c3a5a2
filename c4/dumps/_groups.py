"""One process group, as all the dumps together show it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest

from c4._records import Operation
from c4._stalls import Stall
from c4.dumps._calls import Call
from c4.dumps._dump import WORLD, Dump, Issued, Progress

# Some members can finish these before others have begun.
_ONE_WAY = ("broadcast", "reduce", "gather", "scatter", "all_to_all", "broadcast_oop", "reduce_oop")
_HISTORY = 32


@dataclass
class GroupView:
    key: str
    name: str
    dumps: Mapping[int, Dump]
    members: tuple[int, ...]
    progress: dict[int, Progress] = field(default_factory=dict)

    def label(self, number: int) -> str:
        description = next(iter(self.progress.values())).description
        anonymous = description in ("", "undefined")
        return f" (collective {number} of {f'group {self.name}' if anonymous else description})"

    def operation(self, call: Call, number: int, ends: tuple[int, ...] = ()) -> Operation:
        """A collective's members are left out: no rule used here needs them, and they are many."""
        return Operation(
            call.name, self.key, ends, number, call.arguments, call.location, caller=call.caller
        )

    def history(self, rank: int, until: int) -> list[Operation]:
        issued = self.progress[rank].collectives if rank in self.progress else {}
        numbers = [n for n in range(until - _HISTORY, until + 1) if n in issued]
        return [self.operation(issued[n].call, n) for n in numbers]

    def claims(self) -> dict[int, tuple[int, ...]]:
        """The members as each of them lists them, if they do not all agree."""
        dumps = {rank: self.dumps[rank] for rank in self.members if rank in self.dumps}
        claims = {r: claim for r, dump in dumps.items() if (claim := dump.members.get(self.name))}
        copies = {id(claim): claim for claim in claims.values()}  # few, and long
        return claims if len(set(copies.values())) > 1 else {}

    def first_disagreement(self) -> int | None:
        """The number of the first collective that is not the same on all ranks."""
        first: dict[int, tuple[str, str]] = {}
        differing = (
            number
            for progress in self.progress.values()
            for number, issued in progress.collectives.items()
            if first.setdefault(number, issued.call[:2]) != issued.call[:2]
        )
        return min(differing, default=None)

    @cached_property
    def positions(self) -> dict[int, int]:
        """The last collective that each member issued, where its dump tells."""
        known = {rank: self._position(rank) for rank in self.members if rank in self.dumps}
        return {rank: position for rank, position in known.items() if position is not None}

    def _position(self, rank: int) -> int | None:
        dump = self.dumps[rank]
        if rank in self.progress:
            return self.progress[rank].issued
        if dump.whole:
            return 0
        if self.name in dump.counters and not self._mixed:
            return dump.counters[self.name].last_enqueued_collective
        # Its entries are overwritten or left out, which an open one would hardly be.
        return min(self._first_open.values()) - 1 if self._first_open else None

    @cached_property
    def _furthest(self) -> int:
        return max(progress.issued for progress in self.progress.values())

    @cached_property
    def _mixed(self) -> bool:
        return any(progress.mixed for progress in self.progress.values())

    @cached_property
    def _first_open(self) -> dict[int, int]:
        return {
            rank: min(numbers)
            for rank, progress in self.progress.items()
            if (numbers := [n for n, each in progress.collectives.items() if each.state == "open"])
        }

    def dead(self) -> set[int]:
        """Ranks that hold open what another has completed, as they do after a GPU error."""
        completed = max(progress.completed for progress in self.progress.values())
        reached = min([completed, *self.positions.values()])
        return {
            rank
            for rank, number in self._first_open.items()
            if number <= reached
            and self.progress[rank].collectives[number].call.name not in _ONE_WAY
        }

    def behind(self) -> set[int]:
        return self.dead() | {
            rank for rank, position in self.positions.items() if position < self._furthest
        }

    def stalls(self) -> Iterator[Stall]:
        """The collectives at which a member's queue starts, or that one has yet to reach."""
        unknown = [rank for rank in self.members if rank not in self.dumps]
        numbers = set(self._first_open.values())
        if lags := set(self.positions.values()) - {self._furthest}:
            held = {n for progress in self.progress.values() for n in progress.collectives}
            numbers |= {min((n for n in held if n > lag), default=0) for lag in lags}
        for number in sorted(numbers):
            absent = {rank for rank, position in self.positions.items() if position < number}
            stall = Stall(absent=absent, unknown=unknown, label=self.label(number))
            waiting = ("open", "ended") if absent else ("open",)
            for rank, progress in self.progress.items():
                if (issued := progress.collectives.get(number)) and issued.state in waiting:
                    stall.add(rank, self.operation(issued.call, number), issued.order)
            if stall.calls:
                yield stall

    def transfers(self) -> Iterator[Stall]:
        """Open sends and receives, which pair up in order between two ranks."""
        queues: dict[tuple[int, ...], dict[str, list[Issued]]]
        queues = defaultdict(lambda: defaultdict(list))
        for progress in self.progress.values():
            for issued in progress.transfers:
                if issued.call.ends and max(issued.call.ends) < len(self.members):
                    queues[issued.call.ends][issued.call.name].append(issued)
        for indices, queue in queues.items():
            ends, lead = tuple(self.members[i] for i in indices), self._lead(indices)
            # The end that lags holds open some whose other halves are done, as in a stalled batch.
            sends, receives = queue["send"][max(-lead, 0) :], queue["recv"][max(lead, 0) :]
            for number, pair in enumerate(zip_longest(sends, receives)):
                lacking = {rank for rank, issued in zip(ends, pair, strict=True) if not issued}
                unknown = {rank for rank in lacking if rank not in self.dumps}
                stall = Stall(absent=lacking - unknown, unknown=unknown)
                for rank, issued in zip(ends, pair, strict=True):
                    if issued:
                        stall.add(rank, self.operation(issued.call, number, ends), issued.order)
                yield stall

    def _lead(self, indices: tuple[int, ...]) -> int:
        """How many more sends than receives are done, if both buffers reach back to the start."""
        ends = [self.members[index] for index in indices]
        if not all(rank in self.progress and self.dumps[rank].whole for rank in ends):
            return 0
        sender, receiver = (self.progress[rank].passed for rank in ends)
        return sender["send", indices] - receiver["recv", indices]


def group_views(dumps: Mapping[int, Dump], world: tuple[int, ...]) -> dict[str, GroupView]:
    """gloo names no group's members, so they are the ranks that were seen to use it."""
    views: dict[str, GroupView] = {}
    for rank, dump in sorted(dumps.items()):
        for name, progress in dump.groups.items():
            members = dump.members.get(name, ())
            key = f"{name} {members[:1]}"  # the parts of one split may share a name
            views.setdefault(key, GroupView(key, name, dumps, members)).progress[rank] = progress
    for view in views.values():
        view.members = view.members or (world if view.name == WORLD else tuple(view.progress))
    return views
