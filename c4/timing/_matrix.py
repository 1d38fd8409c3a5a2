"""The delay matrix: a slow row is a sender, a column a receiver, both a NIC, and a cell a link.

Each slow cell has a few suspects. A healthy cell clears those that it also depends on, and of the
rest, the ones that account for most slow cells remain. Probes add cells until one is left.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from random import Random
from typing import NamedTuple

from c4 import _wording as say
from c4._records import Diagnosis
from c4.timing._records import Fault, Suspect, Transfer

_MOST_PEERS = 128


class Cell(NamedTuple):
    sender: int
    receiver: int
    size: int
    medium: str
    links: tuple[str, ...]

    @classmethod
    def of(cls, sent: Transfer) -> "Cell":
        return cls(sent.sender, sent.receiver, sent.size, sent.medium, sent.links)

    @property
    def connection(self) -> Suspect:
        return Suspect("link", (self.sender, self.receiver))

    @property
    def suspects(self) -> list[Suspect]:
        return [
            Suspect("sender", (self.sender,)),
            Suspect("receiver", (self.receiver,)),
            Suspect("nic", (self.sender,)),
            Suspect("nic", (self.receiver,)),
            *([Suspect("link", link=link) for link in self.links] or [self.connection]),
        ]


class Inquiry:
    """The evidence on one bad cell's suspects."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.bad = {cell}
        self._uncleared = cell.suspects

    def add(self, cell: Cell, bad: bool) -> None:
        if cell.medium != self.cell.medium:
            return
        if bad:
            self.bad.add(cell)
        elif cell.size >= self.cell.size:  # a smaller message may be too short to feel it
            cleared = cell.suspects
            self._uncleared = [each for each in self._uncleared if each not in cleared]

    def suspects(self) -> list[Suspect]:
        counts = Counter(each for cell in self.bad for each in cell.suspects)
        most = max((counts[each] for each in self._uncleared), default=0)
        best = [each for each in self._uncleared if counts[each] == most]
        one_way = {each.ranks for each in best if each.part != "nic"}
        return [e for e in best if e.part != "nic" or e.ranks not in one_way] or [
            self.cell.connection
        ]

    def pairs_to_probe(self, ranks: Collection[int]) -> Iterator[tuple[int, int]]:
        """Each end with other peers, which lie all over the fabric, for as long as it is open."""
        sender, receiver = self.cell.sender, self.cell.receiver
        peers = sorted(set(ranks) - {sender, receiver})
        for peer in Random(0).sample(peers, min(len(peers), _MOST_PEERS)):
            if len(self.suspects()) == 1:
                return
            yield from ((sender, peer), (peer, receiver))

    def explained(self) -> set[Cell]:
        suspects = set(self.suspects())
        return {cell for cell in self.bad if suspects & {*cell.suspects, cell.connection}}

    def fault(self, slowdown: float) -> Fault:
        suspects, cells = self.suspects(), self.explained()
        ranks = {rank for each in suspects for rank in each.ranks}
        ranks = ranks or {rank for cell in cells for rank in (cell.sender, cell.receiver)}
        hang = math.isinf(slowdown)
        effect = "never arrive" if hang else f"take {slowdown:.2f} times as long as their like"
        pairs = len({cell.connection for cell in cells})
        names = [_name(each, self.cell.medium) for each in suspects]
        cause = (
            f"the fault is in {names[0]}"
            if len(names) == 1
            else f"the traffic cannot tell {say.listed(names)} apart"
        )
        message = (
            f"messages from rank {self.cell.sender} to rank {self.cell.receiver} {effect}"
            f"{f', as on {pairs - 1} more of the connections' * (pairs > 1)}; {cause}"
        )
        found = Diagnosis(
            "hang" if hang else "slow", tuple(sorted(ranks)), None, say.sentence(message)
        )
        return Fault(
            "communication hang" if hang else "communication slow", tuple(suspects), slowdown, found
        )


def _name(suspect: Suspect, medium: str) -> str:
    if suspect.part == "link":
        ends = "from rank {} to rank {}"
        return f"the link {suspect.link or ends.format(*suspect.ranks)}"
    port = "NVLinks" if medium == "nvlink" else "NIC or its cable"
    side = {"sender": "sending side", "receiver": "receiving side", "nic": port}
    return f"rank {suspect.ranks[0]}'s {side[suspect.part]}"
