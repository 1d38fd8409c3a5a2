"""This process as a rank of a world: its operations in flight, and how it leaves.

An operation's inputs are read when it is issued, but its outputs are written only when it is
waited for. Until then the compiled kernels report any other use of those buffers.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import native
from _fastci_devices.cuda import streams
from _fastci_devices.distributed import payload
from _fastci_devices.distributed.work import Span, Work, conflict
from _fastci_devices.hub import frames, stack_dump
from _fastci_devices.hub.client import Client, numbers

# A launcher kills the other ranks as soon as one fails, at whatever line they have reached. So a
# failed rank stays until they are blocked or done, but not for ever: they may wait outside NCCL.
_LINGER_SECONDS = 10.0

joined: list[World] = []


class World(Client):
    def __init__(
        self, name: str, rank: int, size: int, *, reusable: bool = False, on_gloo: bool = False
    ) -> None:
        super().__init__(name, rank, size, reusable=reusable, on_gloo=on_gloo)
        self._pending: dict[int, Work] = {}
        self._touched: set[int] = set()
        joined.append(self)

    def issue(
        self,
        work: Work,
        sends: dict[int, Tensor],
        factor: float | None,
        ahead: list[int],
        **fields: object,
    ) -> int:
        """`ahead` are the works before it on its communicator's stream."""
        self._check_joined()
        spans = work.spans()
        for number, earlier in list(self._pending.items()):
            is_before = earlier.lane == work.lane or number in streams.deferred
            if is_before and conflict(spans, earlier.spans()):
                self.finish(number, "kernel")
        if work.tree:
            work.tree.start()
            sends = {}
        distinct = {id(tensor): tensor for tensor in sends.values()}
        readers = defaultdict(list)
        for to, tensor in sends.items():
            readers[id(tensor)].append(to)
        places = {identity: place for place, identity in enumerate(distinct)}
        number = self.announce(
            [payload.pack(each, factor, readers[identity]) for identity, each in distinct.items()],
            buffers={to: places[id(tensor)] for to, tensor in sends.items()},
            after=[*ahead, *streams.awaited(work.device)],
            **fields,
        )
        self._pending[number] = work
        _watch(number, spans)
        return number

    def connect(self, **fields: object) -> None:
        """Block until a communicator's other ranks have come."""
        self._check_joined()
        with self._waiting_for(number := self.announce((), connects=True, **fields)):
            self._ask(number, "host")

    def finish(self, number: int, waiter: str = "host") -> bool:
        """Complete a work and those before it in its lane. False if the host goes on without.

        `waiter` is what would wait on a real GPU: "host", "stream", "kernel" or "nothing".
        """
        work = self._pending.get(number)
        if not work:
            return True
        if waiter != "nothing" and (work.device is None or not streams.has_room()):
            waiter = "host"
        due = [n for n, w in list(self._pending.items()) if w.lane == work.lane and n <= number]
        left = list(itertools.dropwhile(lambda n: self._finish_one(n, waiter), due))
        for each in left if waiter != "nothing" else ():
            self._defer(each)
        if left and waiter == "stream":
            streams.hold(work.device, left)
        return not left

    def abandon(self, group: int | None = None) -> None:
        for number, work in list(self._pending.items()):
            if group in (None, work.lane.group):
                self._forget(number)

    def finish_all(self) -> None:
        for number in list(self._pending):
            self.finish(number)

    def note_touch(self, number: int, surely: bool) -> None:
        if number not in self._pending:
            return
        if number in streams.deferred:
            self.finish(number, "kernel")
        elif surely and number not in self._touched and not frames.is_copy_discarded():
            self._touched.add(number)
            self._hub.tell("touch", work=number, location=frames.here(), stack=frames.stack())

    def pause(self, failure: frames.Failure | None) -> bool:
        with suppress(OSError):
            with suppress(torch.distributed.DistBackendError), torch_private.plain_tensors():
                streams.catch_up()
            self._hub.tell("pause", failure=failure, is_alone=self._is_alone())
        return not self._is_stopped

    def leave(self, failure: frames.Failure | None, *, linger: bool) -> None:
        # A verdict that arrives now is already on record, and must not spoil the clean-up.
        with suppress(OSError, EOFError):
            if not failure:
                with suppress(torch.distributed.DistBackendError):
                    self.finish_all()
            number = next(numbers)
            self._hub.tell("leave", failure=failure, work=number, is_alone=self._is_alone())
            if linger:
                self._hub.reply_to(number, _LINGER_SECONDS)
        self.disconnect()

    def disconnect(self) -> None:
        joined.remove(self)
        self.abandon()
        self._hub.close()
        if not joined:
            stack_dump.cancel()

    def _check_joined(self) -> None:
        if self not in joined:
            raise torch.distributed.DistBackendError("NCCL communicator was aborted.")

    def _finish_one(self, number: int, waiter: str) -> bool:
        if waiter == "nothing" and number in self._waiting:
            return False
        with self._waiting_for(number):
            work = self._pending.get(number)
            if work is None:
                return True
            try:
                reply = self._ask(number, waiter)
            except torch.distributed.DistBackendError:
                self._forget(number)
                raise
            if not reply or not reply.done:
                return False
            self._forget(number)
            work.deliver(reply.buffers, self.rank)
            return True

    def _defer(self, number: int) -> None:
        work = self._pending[number]
        work.reads = []  # they were read when it was issued
        native.library.fastci_unwatch(number)
        _watch(number, work.outputs())
        streams.defer(number, functools.partial(self.finish, number))

    def _forget(self, number: int) -> None:
        self._pending.pop(number, None)
        native.library.fastci_unwatch(number)
        streams.forget(number)


def finish_all() -> None:
    with torch_private.plain_tensors():
        for world in list(joined):
            world.finish_all()


def pause_all(error: BaseException | None) -> bool:
    return all([world.pause(frames.failure(error)) for world in joined])  # noqa: C419


def _watch(number: int, spans: set[Span]) -> None:
    for span in spans:
        native.library.fastci_watch(number, *span)
