"""Runs a schedule on real tensors, by point-to-point calls on any `torch.distributed` backend.

This file imports only the standard library and, when it runs, torch. It takes a schedule as parsed
JSON, so it can be loaded by its path, or copied, where `forestcoll` is not installed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

    # Sends to some ranks and receives from some, all at once, and returns when that is done.
    Exchange = Callable[[dict[int, Tensor], dict[int, Tensor]], None]

__all__ = ["Executor"]

_FORMAT = 1
_OPERATIONS = {
    "sum": "add",
    "avg": "add",
    "product": "mul",
    "min": "minimum",
    "max": "maximum",
    "band": "bitwise_and",
    "bor": "bitwise_or",
    "bxor": "bitwise_xor",
}
_PIECE_BYTES, _MOST_PIECES = 4 << 20, 32


class Transfer(NamedTuple):
    """One edge of a tree. It can start once the transfers of lower levels are done."""

    level: int
    sender: int
    receiver: int
    reduces: bool
    # From where to where the root's shard lies in the buffer, and the tree's part in the shard.
    shard: tuple[Fraction, Fraction]
    part: tuple[Fraction, Fraction]


# For each peer, the slices of the buffer that one message holds, and whether each is to be added.
_Messages = dict[int, list[tuple[slice, bool]]]


class Executor:
    """One rank's part in a schedule. Rank i of `group` is the schedule's GPU i.

    With `exchange` and `rank`, that function carries the messages instead of `torch.distributed`.
    """

    def __init__(
        self,
        schedule: Mapping[str, Any],
        group: ProcessGroup | None = None,
        *,
        rank: int | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        if schedule.get("format") != _FORMAT:
            raise ValueError(f"the schedule has format {schedule.get('format')}, not {_FORMAT}")
        self._collective, self._size = schedule["collective"], len(schedule["gpus"])
        if exchange is None:
            exchange = _Distributed(group, self._size)
            rank = exchange.rank
        if rank is None or not 0 <= rank < self._size:
            raise ValueError(f"rank {rank} is not one of the schedule's {self._size}")
        self._rank, self._exchange = rank, exchange
        self._transfers = [own for own in transfers(schedule) if rank in (own.sender, own.receiver)]
        self._rounds = lru_cache(self._plan)

    def run(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Return the collective's result, and leave `tensor` as it is. Every rank must call this.

        Allgather joins, and reduce-scatter divides, along the first dimension. What a reduce
        returns has a meaning only at its root.
        """
        import torch

        if op not in _OPERATIONS:
            raise ValueError(f"unknown operation {op!r}: use one of {', '.join(_OPERATIONS)}")
        if self._collective == "reduce-scatter" and (not tensor.ndim or len(tensor) % self._size):
            raise ValueError(f"cannot divide shape {list(tensor.shape)} among {self._size} ranks")
        if self._collective == "allgather":
            result = torch.stack([tensor.detach()] * self._size).contiguous()
            result = result.flatten(0, min(1, tensor.ndim))
        else:
            result = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._move(result.view(-1), getattr(torch, _OPERATIONS[op]))
        if self._collective == "reduce-scatter":
            result = result.tensor_split(self._size)[self._rank].clone()
        if op == "avg" and "reduce" in self._collective:
            is_whole = not (result.is_floating_point() or result.is_complex())
            result.div_(self._size, rounding_mode="trunc" if is_whole else None)
        return result

    def _move(self, buffer: Tensor, combine: Callable[..., Tensor]) -> None:
        import torch

        pieces = min(_MOST_PIECES, 1 + buffer.nbytes // _PIECE_BYTES)
        for sends, receives in self._rounds(len(buffer), pieces):
            outgoing = {peer: torch.cat([buffer[at] for at, _ in sends[peer]]) for peer in sends}
            sizes = {peer: [at.stop - at.start for at, _ in receives[peer]] for peer in receives}
            incoming = {peer: buffer.new_empty(sum(sizes[peer])) for peer in receives}
            self._exchange(outgoing, incoming)
            for peer, slices in receives.items():
                for (at, reduces), data in zip(
                    slices, incoming[peer].split_with_sizes(sizes[peer]), strict=True
                ):
                    buffer[at] = combine(buffer[at], data) if reduces else data

    def _plan(self, elements: int, pieces: int) -> list[tuple[_Messages, _Messages]]:
        """Return what to send and receive in each round. Each piece follows the last by a round.

        All ranks number the rounds alike and post a round's calls together, so none can deadlock.
        """
        rounds: dict[int, tuple[_Messages, _Messages]] = defaultdict(lambda: ({}, {}))
        for own in self._transfers:
            receives = own.receiver == self._rank
            first, last = (int(elements * edge) for edge in own.shard)
            for piece in range(pieces):
                low, high = (first + (last - first) * edge // pieces for edge in (piece, piece + 1))
                start, stop = (low + int((high - low) * edge) for edge in own.part)
                if start < stop:
                    messages = rounds[own.level + piece][receives]
                    peer = own.sender if receives else own.receiver
                    messages.setdefault(peer, []).append((slice(start, stop), own.reduces))
        return [rounds[number] for number in sorted(rounds)]


class _Distributed:
    def __init__(self, group: ProcessGroup | None, size: int) -> None:
        import torch.distributed as dist

        self._ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        if len(self._ranks) != size:
            raise ValueError(f"the schedule is for {size} ranks, not {len(self._ranks)}")
        self._group, self.rank = group, dist.get_rank(group)
        if size > 1 and "nccl" in dist.get_backend(group):
            import torch

            # NCCL needs every rank in a group's first batch, but a round may leave some out.
            token = torch.zeros(2, device="cuda")
            self({(self.rank + 1) % size: token[:1]}, {(self.rank - 1) % size: token[1:]})

    def __call__(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        import torch.distributed as dist

        calls = [
            dist.P2POp(call, tensor, self._ranks[peer], self._group)
            for call, tensors in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in tensors.items()
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()


def transfers(schedule: Mapping[str, Any]) -> Iterator[Transfer]:
    """Yield every edge of every tree. It is shared with the XML writer, and is not public."""
    # JSON turns a name that is a tuple into a list, which is no key.
    ranks = {repr(gpu): rank for rank, gpu in enumerate(schedule["gpus"])}
    first_level = next_phase = 0
    for phase in schedule.get("phases", [schedule]):
        reduces = "reduce" in phase["collective"]
        shards, edge = {}, Fraction(0)
        for root, shard in phase["shards"]:
            shards[repr(root)] = edge, (edge := edge + Fraction(shard))
        used: dict[str, Fraction] = defaultdict(Fraction)
        for tree in phase["trees"]:
            root = repr(tree["root"])
            part = used[root], used[root] + Fraction(tree["share"])
            used[root] = part[1]
            ready = [first_level] * len(ranks)
            for path in tree["paths"]:
                sender, receiver = ranks[repr(path[0])], ranks[repr(path[-1])]
                yield Transfer(ready[sender], sender, receiver, reduces, shards[root], part)
                ready[receiver] = max(ready[receiver], ready[sender] + 1)
            next_phase = max(next_phase, *ready)
        first_level = next_phase
