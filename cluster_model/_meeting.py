"""The ranks' parts in one operation, as they arrive."""

from dataclasses import dataclass

import c4
from cluster_model._messages import Issue


@dataclass(frozen=True, eq=False)
class Part:
    rank: int
    operation: c4.Operation
    issue: Issue
    blobs: list[bytes]


@dataclass(frozen=True, slots=True)
class Completed:
    session: str
    at: float
    operation: str
    ranks: tuple[int, ...]
    gpus: tuple[int, ...]
    bytes: int
    root: int | None  # a GPU


class Meeting:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._staying: list[Part] = []

    @property
    def is_over(self) -> bool:
        return self._is_full and not self._staying

    @property
    def _is_full(self) -> bool:
        return len(self.parts) == len(self.parts[0].operation.members)

    def enter(self, part: Part) -> list[Part]:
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

    def refusal(self) -> str | None:
        """NCCL's own error for two ranks on one GPU."""
        users: dict[int | None, int] = {}
        for part in sorted(self.parts, key=lambda part: part.rank):
            device = part.issue.device
            first = users.setdefault(device, part.rank)
            # A barrier has no tensor, so its device is only a guess.
            if first != part.rank and device is not None and part.issue.name != "barrier":
                return (
                    "NCCL error: invalid usage. Duplicate GPU detected : "
                    f"rank {first} and rank {part.rank} both on CUDA device {device}"
                )
        return None

    def parcels_for(self, rank: int) -> dict[int, bytes]:
        return {
            part.rank: part.blobs[part.issue.parcels[rank]]
            for part in self.parts
            if rank in part.issue.parcels
        }

    def summary(self) -> Completed | None:
        """None for a meeting that involves no GPU: on gloo, or in init_process_group."""
        last = self.parts[-1]
        gpus = {p.rank: p.issue.device for p in self.parts if p.issue.device is not None}
        if not gpus:
            return None
        return Completed(
            last.issue.session,
            max(part.issue.at for part in self.parts),
            "send_recv" if last.operation.is_transfer else last.operation.name,
            last.operation.members,
            tuple(gpus[rank] for rank in last.operation.members),
            max(part.issue.bytes for part in self.parts),
            None if last.issue.root is None else gpus[last.issue.root],
        )
