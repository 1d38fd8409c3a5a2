"""This process as a rank of a world: its link to the hub, and its operations in flight.

An operation's inputs are read when it is issued, but its outputs are written only when it is
waited for. Until then the compiled kernels report any other use of those buffers.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from _fastci_devices import frames, launchers, native, payload, torch_private
from _fastci_devices.link import Link, Reply

# A launcher kills the other ranks as soon as one fails, at whatever line they have reached. So a
# failed rank stays until they are blocked or done, but not for ever: they may wait outside NCCL.
_LINGER_SECONDS = 10.0

_numbers = itertools.count()
joined: list[World] = []


class Lane(NamedTuple):
    """The works of a lane finish in order, as on a CUDA stream."""

    group: int
    peer: int | None = None


@dataclass
class Work:
    lane: Lane
    reads: list[Tensor]
    receives: dict[int, Tensor]  # by the rank that fills it
    reduction: str | None

    def spans(self) -> list[tuple[int, int, bool]]:
        """(address, bytes, whether it is written) of each dense buffer."""
        uses = [(t, False) for t in self.reads] + [(t, True) for t in self.receives.values()]
        dense = ((t, written) for t, written in uses if t.is_contiguous() and t.numel())
        return list({(t.data_ptr(), t.nbytes, written) for t, written in dense})


class World:
    def __init__(self, name: str, rank: int, size: int, *, reusable: bool = False) -> None:
        self._link, self._rank = Link(), rank
        self._pending: dict[int, Work] = {}
        self._touched: set[int] = set()
        self._threads = {threading.main_thread().ident}  # those that may issue an operation
        self._waiting: dict[int, int] = {}  # work -> thread
        self._finished = threading.Condition()
        self._is_stopped = False
        launch, index = launchers.worker() or (None, None)
        self._link.tell(
            "join",
            world=name,
            rank=rank,
            size=size,
            pid=os.getpid(),
            launch=launch if index == rank else None,
            reusable=reusable,
        )
        joined.append(self)

    def create_group(self, name: str, members: list[int]) -> None:
        group = {"name": name, "members": members, "location": frames.here()}
        self._link.tell("create", group=group)

    def issue(
        self, work: Work, sends: dict[int, Tensor], factor: float | None, **fields: object
    ) -> int:
        if self not in joined:
            raise torch.distributed.DistBackendError("NCCL communicator was aborted.")
        self._threads.add(threading.get_ident())
        spans = work.spans()
        for number, earlier in list(self._pending.items()):
            if earlier.lane == work.lane and _conflict(spans, earlier.spans()):
                self.finish(number)
        distinct = {id(tensor): tensor for tensor in sends.values()}
        readers = defaultdict(list)
        for to, tensor in sends.items():
            readers[id(tensor)].append(to)
        places = {identity: place for place, identity in enumerate(distinct)}
        number, (location, caller) = next(_numbers), frames.here_and_caller()
        self._link.tell(
            "issue",
            [payload.pack(each, factor, readers[identity]) for identity, each in distinct.items()],
            work=number,
            parcels={to: places[id(tensor)] for to, tensor in sends.items()},
            location=location,
            caller=caller,
            unwinding=frames.failure(sys.exc_info()[1]),
            **fields,
        )
        self._pending[number] = work
        for span in spans:
            native.library.fastci_watch(number, *span)
        return number

    def finish(self, number: int, *, block: bool = True) -> bool:
        """Complete a work and those before it in its lane. Without `block`, only if ready."""
        work = self._pending.get(number)
        due = [n for n, w in list(self._pending.items()) if work and w.lane == work.lane]
        return all(self._finish_one(n, block) for n in due if n <= number)

    def meet(self, size: int, seconds: float) -> bool:
        """Wait until all ranks have joined. False if they take longer than that."""
        call = {"name": "init_process_group", "group": "", "arguments": ""}
        number = self.issue(Work(Lane(-1), [], {}, None), {}, None, members=[*range(size)], **call)
        del self._pending[number]
        reply = self._ask(number, "rank", seconds)
        if reply and reply.error:
            raise torch.distributed.DistBackendError(reply.error)
        return reply is not None

    def abandon(self, group: int | None = None) -> None:
        for number, work in list(self._pending.items()):
            if group in (None, work.lane.group):
                self._forget(number)

    def finish_all(self) -> None:
        for number in list(self._pending):
            self.finish(number)

    def note_touch(self, number: int) -> None:
        if number in self._pending and number not in self._touched:
            self._touched.add(number)
            self._link.tell("touch", work=number, location=frames.here(), stack=frames.stack())

    def pause(self, failure: frames.Failure | None) -> bool:
        with suppress(OSError):
            self._link.tell("pause", failure=failure)
        return not self._is_stopped

    def leave(self, failure: frames.Failure | None, *, linger: bool) -> None:
        # A verdict that arrives now is already on record, and must not spoil the clean-up.
        with suppress(OSError, EOFError):
            if not failure:
                with suppress(torch.distributed.DistBackendError):
                    self.finish_all()
            number = next(_numbers)
            self._link.tell("leave", failure=failure, work=number)
            if linger:
                self._link.reply_to(number, _LINGER_SECONDS)
        self.disconnect()

    def disconnect(self) -> None:
        joined.remove(self)
        self.abandon()
        self._link.close()

    def _finish_one(self, number: int, block: bool) -> bool:
        with self._finished:
            if number in self._waiting and not block:
                return False
            self._finished.wait_for(lambda: number not in self._waiting)
            work = self._pending.get(number)
            if work is None:
                return True
            self._waiting[number] = threading.get_ident()
        try:
            reply = self._ask(number, self._what_blocks() if block else "poll")
            if not reply or not reply.done:
                return False
            self._forget(number)
            if reply.error:
                self._is_stopped = True
                raise torch.distributed.DistBackendError(reply.error)
            _deliver(work, reply.parcels, self._rank)
            return True
        finally:
            with self._finished:
                del self._waiting[number]
                self._finished.notify_all()

    def _what_blocks(self) -> str:
        active = self._threads.intersection(sys._current_frames())
        return "thread" if active - set(self._waiting.values()) else "rank"

    def _ask(self, number: int, blocks: str, seconds: float | None = None) -> Reply | None:
        try:
            stack = frames.stack() if blocks == "rank" else []
            self._link.tell("wait", work=number, blocks=blocks, stack=stack)
            return self._link.reply_to(number, seconds)
        except (EOFError, ConnectionError):
            return Reply(True, "The simulated cluster has ended.", {})

    def _forget(self, number: int) -> None:
        self._pending.pop(number, None)
        native.library.fastci_unwatch(number)


def finish_all() -> None:
    with torch_private.plain_tensors():
        for world in list(joined):
            world.finish_all()


def pause_all(error: BaseException | None) -> bool:
    return all([world.pause(frames.failure(error)) for world in joined])  # noqa: C419


def _deliver(work: Work, parcels: dict[int, bytes], rank: int) -> None:
    arrived: dict[int, tuple[Tensor, list[bytes]]] = {}
    for source, tensor in work.receives.items():
        arrived.setdefault(id(tensor), (tensor, []))[1].append(parcels[source])
    with torch_private.plain_tensors():
        for tensor, parts in arrived.values():
            # The same tensor may be given twice as an output: the last rank's data stays.
            contents = [payload.receive(part, rank) for part in parts]
            payload.unpack(contents if work.reduction else contents[-1:], work.reduction, tensor)


def _conflict(ours: Iterable[tuple[int, int, bool]], theirs: list[tuple[int, int, bool]]) -> bool:
    return any(
        start < other + other_size and other < start + size and (written or other_written)
        for start, size, written in ours
        for other, other_size, other_written in theirs
    )
