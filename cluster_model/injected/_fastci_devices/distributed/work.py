"""An operation in flight, and the buffers that it uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from _fastci_devices.build import native
from _fastci_devices.distributed import payload
from _fastci_devices.distributed.communicators import Communicator
from _fastci_devices.distributed.trees import Tree

Span = tuple[int, int, bool]  # address, bytes, and whether it is written


class Lane(NamedTuple):
    """The works of a lane finish in order, as on a CUDA stream."""

    group: int
    communicator: Communicator


@dataclass
class Work:
    lane: Lane
    reads: list[Tensor]
    receives: dict[int, Tensor]  # by the rank that fills it
    reduction: str | None
    device: int | None  # None for a barrier, which blocks a real host as well
    tree: Tree | None = None  # which then moves its data

    def spans(self) -> set[Span]:
        """Of each dense buffer."""
        uses = [(t, False) for t in self.reads] + [(t, True) for t in self.receives.values()]
        dense = ((t, written) for t, written in uses if t.is_contiguous() and t.numel())
        return {(t.data_ptr(), t.nbytes, written) for t, written in dense}

    def outputs(self) -> set[Span]:
        """Of each buffer that it writes, with any gaps."""
        return {(t.data_ptr(), _extent(t), True) for t in self.receives.values() if t.numel()}

    def deliver(self, buffers: dict[int, bytes], rank: int) -> None:
        if self.tree:
            with native.internal():
                self.tree.finish()
            return
        arrived: dict[int, tuple[Tensor, list[bytes]]] = {}
        for source, tensor in self.receives.items():
            arrived.setdefault(id(tensor), (tensor, []))[1].append(buffers[source])
        with native.internal():
            for tensor, parts in arrived.values():
                # The same tensor may be given twice as an output: the last rank's data stays.
                contents = [payload.receive(part, rank) for part in parts]
                payload.unpack(
                    contents if self.reduction else contents[-1:], self.reduction, tensor
                )


def conflict(ours: set[Span], theirs: set[Span]) -> bool:
    return any(
        start < other + other_size and other < start + size and (written or other_written)
        for start, size, written in ours
        for other, other_size, other_written in theirs
    )


def _extent(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()
