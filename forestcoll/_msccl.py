"""A schedule as an MSCCL program: per GPU, a thread block for each peer and direction.

Every block takes its steps in one global order, level by level, which rules out deadlock.
"""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, cycle, pairwise
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from forestcoll._schedule import Schedule
from forestcoll._topology import TopologyError
from forestcoll.executor import Transfer, transfers

Runtime = Literal["msccl", "azure", "rccl"]

# Steps in a block, and blocks on a GPU.
_LIMITS = {"msccl": (256, 216), "azure": (64, 64), "rccl": (64, 64)}
_MOST_GPUS, _MOST_CHUNKS, _MOST_ELEMENTS = 1024, 32_767, 4096
_MOST_CHANNELS, _PEERS_PER_CHANNEL, _CHUNKS_PER_STEP, _AWAITED_BLOCKS = 32, 32, 71, 128
_STEP_FIELDS = "s type srcbuf srcoff dstbuf dstoff cnt depid deps hasdep"
# The largest call that uses the file. Scratch memory is set aside in proportion to it.
_MAX_BYTES, _MAX_BYTES_WITH_SCRATCH = 1 << 40, 1 << 30


class LimitError(TopologyError):
    """The schedule is more than the runtime can load. Fewer trees per root may fit."""


class _Move(NamedTuple):
    level: int
    start: int
    chunks: int
    reduces: bool
    sender: int
    receiver: int


@dataclass
class _Step:
    type: str
    source: tuple[str, int]
    target: tuple[str, int]
    chunks: int
    after: "_Step | None" = None
    is_awaited: bool = False
    # Its block and its place there, once these are numbered.
    place: tuple[int, int] = (-1, -1)


@dataclass
class _Gpu:
    # Blocks by (the peer to send to, the peer to receive from, channel).
    blocks: dict[tuple[int, int, int], list[_Step]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # For the first chunk of each run, the step that last wrote it.
    written: dict[int, _Step] = field(default_factory=dict)
    scratch: int = 0


def to_msccl(
    schedule: Schedule, runtime: Runtime = "msccl", *, in_place: bool | None = None
) -> str:
    """Return the XML, or raise `LimitError`. Rank i is the schedule's GPU i.

    `in_place` must match the call. By default it is as in PyTorch: all but allgather and
    reduce-scatter are in place.
    """
    if runtime not in _LIMITS:
        raise ValueError(f"unknown runtime {runtime!r}: use one of {', '.join(_LIMITS)}")
    if in_place is None:
        in_place = schedule.collective not in ("allgather", "reduce-scatter")
    if len(schedule.gpus) > _MOST_GPUS:
        raise TopologyError(f"{runtime} allows {_MOST_GPUS} GPUs, not {len(schedule.gpus)}")
    algo = _Program(schedule, runtime, in_place).element()
    for gpu in algo:
        _check(runtime, "thread blocks on a GPU", len(gpu), _LIMITS[runtime][1])
        _check(runtime, "steps in a block", max(map(len, gpu), default=0), _LIMITS[runtime][0])
        _check(
            runtime,
            "blocks that receive",
            sum(block.get("recv") != "-1" for block in gpu),
            _AWAITED_BLOCKS,
        )
        _check(
            runtime, "XML elements for a GPU", len(algo) + len(list(gpu.iter())), _MOST_ELEMENTS - 1
        )
    ElementTree.indent(algo)
    # The runtimes' hand-written parser takes no declaration, and no space before a slash.
    return ElementTree.tostring(algo, encoding="unicode").replace(" />", "/>") + "\n"


def _check(runtime: Runtime, things: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise LimitError(f"the schedule needs {needed} {things}, but {runtime} allows {limit}")


class _Program:
    def __init__(self, schedule: Schedule, runtime: Runtime, in_place: bool) -> None:
        self._collective, self._runtime, self._in_place = schedule.collective, runtime, in_place
        self._gpus = [_Gpu() for _ in schedule.gpus]
        shards = schedule.phases[0].shards
        self._chunks = schedule.chunks
        _check(runtime, "chunks", self._chunks, _MOST_CHUNKS)
        # The rank that owns each chunk.
        ranks = {gpu: rank for rank, gpu in enumerate(schedule.gpus)}
        self._owners = [
            ranks[root] for root in shards for _ in range(int(shards[root] * self._chunks))
        ]
        moves = sorted(self._moves(list(transfers(json.loads(schedule.to_json())))))
        for move, channel in zip(moves, self._channels(moves), strict=True):
            self._add(move, channel)
        if not in_place and ("reduce" not in self._collective or not moves):
            for start, stop in self._runs({0, self._chunks}):
                step = _Step("cpy", self._place("i", start), self._place("o", start), stop - start)
                self._gpus[self._owners[start]].blocks[-1, -1, 0].append(step)

    def _runs(self, edges: set[int]) -> Iterator[tuple[int, int]]:
        """Cut the buffer at the edges, between owners, and into no more than a step can move."""
        edges |= {at for at, pair in enumerate(pairwise(self._owners), 1) if pair[0] != pair[1]}
        for first, last in pairwise(sorted(edges)):
            yield from pairwise([*range(first, last, _CHUNKS_PER_STEP), last])

    def _moves(self, edges: list[Transfer]) -> Iterator[_Move]:
        """Both halves of an allreduce move the same runs, so a step waits for one other at most."""
        spans = {
            (shard, part): [
                int(self._chunks * (shard[0] + (shard[1] - shard[0]) * at)) for at in part
            ]
            for shard, part in {(edge.shard, edge.part) for edge in edges}
        }
        runs = list(self._runs({at for span in spans.values() for at in span}))
        for edge in edges:
            first, last = (bisect_left(runs, (at,)) for at in spans[edge.shard, edge.part])
            for start, stop in runs[first:last]:
                yield _Move(
                    edge.level, start, stop - start, edge.reduces, edge.sender, edge.receiver
                )

    def _channels(self, moves: list[_Move]) -> list[int]:
        """Give each pair of GPUs as many channels as its steps need, and use them in turn."""
        pairs = [(move.sender, move.receiver) for move in moves]
        peers: Counter[tuple[str, int, int]] = Counter()
        turns = {}
        for (sender, receiver), steps in Counter(pairs).items():
            own: list[int] = []
            for channel in count():
                ends = ("send", sender, channel), ("recv", receiver, channel)
                if all(peers[end] < _PEERS_PER_CHANNEL for end in ends):
                    peers.update(ends)
                    own.append(channel)
                if len(own) * _LIMITS[self._runtime][0] >= steps:
                    break
            _check(self._runtime, "channels", own[-1] + 1, _MOST_CHANNELS)
            turns[sender, receiver] = cycle(own)
        return [next(turns[pair]) for pair in pairs]

    def _add(self, move: _Move, channel: int) -> None:
        sender, receiver = self._gpus[move.sender], self._gpus[move.receiver]
        source, after = self._latest(sender, move.start)
        held, before = self._latest(receiver, move.start)
        if (
            self._collective == "allreduce"
            or not move.reduces
            or self._owners[move.start] == move.receiver
        ):
            target = self._place("o", move.start)
        elif before:
            target = held
        else:
            # A partial sum goes to scratch, since the input must be left as it is.
            target = "s", receiver.scratch
            receiver.scratch += move.chunks
        sender.blocks[move.receiver, -1, channel].append(
            _Step("s", source, target, move.chunks, after)
        )
        step = _Step("r", source, target, move.chunks)
        if move.reduces:
            step = _Step("rrc", held, target, move.chunks, before)
        receiver.blocks[-1, move.sender, channel].append(step)
        receiver.written[move.start] = step
        for awaited in filter(None, (after, step.after)):
            awaited.is_awaited = True

    def _latest(self, gpu: _Gpu, start: int) -> tuple[tuple[str, int], _Step | None]:
        """Where a GPU holds a run, and the step that put it there."""
        step = gpu.written.get(start)
        return step.target if step else self._place("i", start), step

    def _place(self, buffer: str, chunk: int) -> tuple[str, int]:
        return buffer, chunk % self._size(buffer)

    def _size(self, buffer: str) -> int:
        is_shard = (self._collective, buffer) in (("allgather", "i"), ("reduce-scatter", "o"))
        return self._chunks // len(self._gpus) if is_shard else self._chunks

    def element(self) -> ElementTree.Element:
        has_scratch = any(gpu.scratch for gpu in self._gpus)
        algo = _element(
            "algo",
            name=f"forestcoll_{self._collective}",
            proto="Simple",
            nchannels=1 + max((key[2] for gpu in self._gpus for key in gpu.blocks), default=0),
            nchunksperloop=self._chunks,
            ngpus=len(self._gpus),
            coll=self._collective.replace("-", "_" if self._runtime == "msccl" else ""),
            inplace=int(self._in_place),
            outofplace=int(not self._in_place),
            minBytes=0,
            maxBytes=_MAX_BYTES_WITH_SCRATCH if has_scratch else _MAX_BYTES,
        )
        for rank, gpu in enumerate(self._gpus):
            sizes = {
                "i_chunks": self._size("i"),
                "o_chunks": self._size("o"),
                "s_chunks": gpu.scratch,
            }
            algo.append(own := _element("gpu", id=rank, **sizes))
            own.extend(_blocks(gpu))
        return algo


def _blocks(gpu: _Gpu) -> Iterator[ElementTree.Element]:
    # Those that receive come first, because only low numbers can be waited for.
    blocks = sorted(gpu.blocks.items(), key=lambda block: (block[0][1] < 0, block[0]))
    for number, (_, steps) in enumerate(blocks):
        for index, step in enumerate(steps):
            step.place = number, index
    for number, ((send, recv, channel), steps) in enumerate(blocks):
        block = _element("tb", id=number, send=send, recv=recv, chan=channel)
        for step in steps:
            awaited = step.after.place if step.after else (-1, -1)
            values = (
                step.place[1],
                step.type,
                *step.source,
                *step.target,
                step.chunks,
                *awaited,
                int(step.is_awaited),
            )
            block.append(_element("step", **dict(zip(_STEP_FIELDS.split(), values, strict=True))))
        yield block


def _element(tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.Element(tag, {name: str(value) for name, value in attributes.items()})
