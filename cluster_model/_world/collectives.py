"""Operations that some of their ranks have entered."""

from collections import defaultdict
from dataclasses import dataclass

import c4
from cluster_model._hardware import Completed
from cluster_model._protocol import Issue


@dataclass(frozen=True, eq=False)
class Contribution:
    rank: int
    operation: c4.Operation
    issue: Issue
    blobs: list[bytes]


class PendingCollective:
    def __init__(self) -> None:
        self.parts: list[Contribution] = []
        self._staying: list[Contribution] = []

    @property
    def is_over(self) -> bool:
        return self._is_full and not self._staying

    @property
    def _is_full(self) -> bool:
        return len(self.parts) == len(self.parts[0].operation.members)

    def enter(self, part: Contribution) -> list[Contribution]:
        """Returns the parts that can finish now. On gloo, some need not wait for everyone."""
        self.parts.append(part)
        self._staying.append(part)
        present = {each.rank: each.operation for each in self.parts}
        leaving = [
            each
            for each in self._staying
            if self._is_full
            or (each.issue.needs is not None and present.keys() >= {*each.issue.needs})
        ]
        if not leaving or c4.disagreeing(present):
            return []
        self._staying = [each for each in self._staying if each not in leaving]
        return leaving

    def release(self) -> list[Contribution]:
        leaving, self._staying = self._staying, []
        return leaving

    def refusal(self) -> str | None:
        """NCCL's own error for two ranks on one GPU."""
        if not self.parts[0].operation.connects:
            return None
        users: dict[int | None, int] = {}
        for part in sorted(self.parts, key=lambda part: part.rank):
            device = part.issue.device
            first = users.setdefault(device, part.rank)
            if first != part.rank and device is not None:
                return (
                    "NCCL error: invalid usage. Duplicate GPU detected : "
                    f"rank {first} and rank {part.rank} both on CUDA device {device}"
                )
        return None

    def garblers(self) -> list[Contribution]:
        """Those whose tensors are not laid out as NCCL takes them to be."""
        orders = defaultdict(set)
        for shape, order in (layout for part in self.parts for layout in part.issue.layouts):
            orders[shape].add(order)

        def is_odd(shape: tuple[int, ...], order: tuple[int, ...]) -> bool:
            return len(orders[shape]) > 1 and list(order) != sorted(order)

        return [
            part
            for part in self.parts
            if part.issue.is_garbled or any(is_odd(*layout) for layout in part.issue.layouts)
        ]

    def buffers_for(self, rank: int) -> dict[int, bytes]:
        return {
            part.rank: part.blobs[part.issue.buffers[rank]]
            for part in self.parts
            if rank in part.issue.buffers
        }

    def summary(self, ignores_faults: bool) -> Completed | None:
        """None for one that moves no GPU's data: on gloo, or to connect."""
        last = self.parts[-1]
        gpus = {p.rank: p.issue.device for p in self.parts if p.issue.device is not None}
        if not gpus or last.operation.connects:
            return None
        return Completed(
            last.issue.session,
            max(part.issue.at for part in self.parts),
            "send_recv" if last.operation.is_transfer else last.operation.name,
            last.operation.members,
            tuple(gpus[rank] for rank in last.operation.members),
            max(part.issue.bytes for part in self.parts),
            None if last.issue.root is None else gpus[last.issue.root],
            ignores_faults,
            min(self.parts, key=lambda part: part.rank).issue.location,
        )


class PendingCollectives:
    """The open ones of a world."""

    def __init__(self) -> None:
        self._by_place: dict[object, PendingCollective] = defaultdict(PendingCollective)
        # Gloo's receivers that have taken from any source: no send to them is known to wait.
        self._listeners: set[tuple[str, int]] = set()

    def enter(self, part: Contribution) -> list[tuple[PendingCollective, list[Contribution]]]:
        """The parts that can finish now, by their collective."""
        operation = part.operation
        collective = self._by_place[operation.channel, operation.sequence]
        finishing = [(collective, collective.enter(part))]
        if collective.is_over:
            self.cancel(part)
        if operation.name == "recv_any_source":
            self._listeners.add((operation.group, part.rank))
            finishing += [(m, m.release()) for m in self._by_place.values() if self._is_heard(m)]
        elif self._is_heard(collective):
            finishing.append((collective, collective.release()))
        return finishing

    def cancel(self, part: Contribution) -> None:
        self._by_place.pop((part.operation.channel, part.operation.sequence), None)

    def clear(self) -> None:
        self._by_place.clear()

    def _is_heard(self, collective: PendingCollective) -> bool:
        first = collective.parts[0].operation
        return first.name == "send" and (first.group, first.members[1]) in self._listeners
