"""Which of NCCL's communicators ProcessGroupNCCL gives an operation, and what it queues behind.

A group has one for each GPU that it is used on. Without `device_id`, it has one more for each pair
of ranks that sends outside a batch. Operations match only within a communicator, and run on its
stream one after another. Making one blocks the host until all its ranks have come.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

# Once two ranks are connected, a send that fits NCCL's buffers need not wait for its receive.
_BUFFERED_BYTES = 1 << 20
_BINDS_TRANSFERS = torch.__version__ >= "2.8"


@dataclass(eq=False)
class Communicator:
    name: str  # the same on all its ranks
    members: list[int]  # their ranks in the world
    _sent_to: set[int] = field(default_factory=set)
    _last: dict[int, bool] = field(default_factory=dict)  # work -> whether it is a transfer
    _before_batch: dict[int, bool] = field(default_factory=dict)

    def ahead(self, *, is_transfer: bool, continues_batch: bool) -> list[int]:
        """The works that the next one waits for. Collectives are in order among themselves."""
        if not continues_batch:
            self._before_batch = self._last
        return [work for work, was in self._before_batch.items() if was or is_transfer]

    def enqueue(self, work: int, name: str, peer: int | None, size: int) -> None:
        if name == "send" and peer is not None:
            if peer in self._sent_to and size <= _BUFFERED_BYTES:
                return
            self._sent_to.add(peer)
        if self._last is self._before_batch:
            self._last = {}
        self._last[work] = name in ("send", "recv")


class Communicators:
    """Those of one group."""

    def __init__(self, name: str, members: list[int], rank: int) -> None:
        self.name, self._members, self._rank = name, members, rank
        self.bound: int | None = None  # the index of `device_id`
        self._by_device: dict[int, Communicator] = {}
        self._by_peer: dict[int, Communicator] = {}

    def device_for_barrier(self) -> int:
        guess = self._members[self._rank] % torch.cuda.device_count()
        return next(iter(self._by_device), guess) if self.bound is None else self.bound

    def get(
        self, device: int, peer: int | None, connect: Callable[[Communicator], None]
    ) -> Communicator:
        """`peer` is the other end of a transfer outside a batch."""
        if self.bound not in (None, device):
            raise dist.DistBackendError(
                "Attempt to perform collective on tensor not on device passed to "
                f"init_process_group (found on cuda:{device}, constrained to cuda:{self.bound})"
            )
        if peer is None or (self.bound is not None and _BINDS_TRANSFERS):
            made, key = self._by_device, device
            name, members = f"{self.name}/{len(made)}", self._members
        else:
            made, key = self._by_peer, peer
            name, members = (
                f"{self.name}/pair",
                sorted({self._members[n] for n in (self._rank, peer)}),
            )
        if key not in made:
            connect(new := Communicator(name, members))
            made[key] = new
        return made[key]
