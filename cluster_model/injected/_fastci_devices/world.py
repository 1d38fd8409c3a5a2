"""This process as a rank of a world: its link to the hub, and its operations in flight.

An operation's inputs are read when it is issued, but its outputs are written only when it is
waited for. Until then the compiled kernels report any other use of those buffers.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from _fastci_devices import frames, last_words, launchers, native, payload, streams, torch_private
from _fastci_devices.link import Link, Reply, clock
from _fastci_devices.work import Span, Work, conflict

# A launcher kills the other ranks as soon as one fails, at whatever line they have reached. So a
# failed rank stays until they are blocked or done, but not for ever: they may wait outside NCCL.
_LINGER_SECONDS = 10.0
# A wait on gloo or a store with less patience than this may be meant to time out.
SHORTEST_TIME_OUT = 60.0
_LOOK_SECONDS = 0.02

_numbers = itertools.count()
joined: list[World] = []


class World:
    def __init__(self, name: str, rank: int, size: int, *, reusable: bool = False) -> None:
        self._link, self._rank = Link(), rank
        self._pending: dict[int, Work] = {}
        self._touched: set[int] = set()
        self._threads = {threading.main_thread().ident}  # those that may issue an operation
        self._waiting: dict[int, int] = {}  # work -> thread
        self._finished = threading.Condition()
        self._is_stopped = False
        self._first = next(_numbers)
        launch, index = launchers.worker() or (None, None)
        self._link.tell(
            "join",
            world=name,
            rank=rank,
            size=size,
            pid=os.getpid(),
            launch=launch if index == rank else None,
            reusable=reusable,
            last_words={
                "signal": last_words.SIGNAL,
                "file": last_words.prepare(),
                "foreign": frames.FOREIGN,
            },
        )
        joined.append(self)

    def create_group(self, name: str, members: list[int], timeout: float) -> None:
        group = {"name": name, "members": members, "location": frames.here()}
        self._link.tell("create", group=group, timeout=timeout)

    def issue(
        self, work: Work, sends: dict[int, Tensor], factor: float | None, **fields: object
    ) -> int:
        if self not in joined:
            raise torch.distributed.DistBackendError("NCCL communicator was aborted.")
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
            parcels={to: places[id(tensor)] for to, tensor in sends.items()},
            after=streams.awaited(work.device),
            **fields,
        )
        self._pending[number] = work
        _watch(number, spans)
        return number

    def announce(self, blobs: Sequence[bytes] = (), **fields: object) -> int:
        self._threads.add(threading.get_ident())
        number, (location, caller) = next(_numbers), frames.here_and_caller()
        unwinding = frames.failure(sys.exc_info()[1])
        self._link.tell(
            "issue",
            blobs,
            work=number,
            location=location,
            caller=caller,
            unwinding=unwinding,
            **fields,
        )
        return number

    def relay(self, calls: Sequence[tuple[list[bytes], dict[str, Any]]]) -> list[dict[int, bytes]]:
        """A `trees.Relay`."""
        numbers = [next(_numbers) for _ in calls]
        for number, (blobs, fields) in zip(numbers, calls, strict=True):
            self._link.tell("issue", blobs, work=number, is_internal=True, **fields)
            self._link.tell("wait", work=number, waiter="host")
        return [reply.parcels for number in numbers if (reply := self._reply_to(number))]

    def report_step(self, gpu: int, busy: float | None) -> float:
        """Returns how many times slower the GPU is. A rank that is to hang gets no answer."""
        self._link.tell("step", work=(number := next(_numbers)), gpu=gpu, busy=busy)
        reply = self._reply_to(number)
        return reply.slowdown if reply else 1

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

    def await_peers(
        self, number: int, seconds: float, is_over: Callable[[], bool] | None = None
    ) -> bool:
        """Block in an operation that was only announced. False if that takes longer than `seconds`.

        The hub ends the wait when the peers have come, unless only `is_over` can tell.
        """
        if number < self._first:  # of a world that this rank has left
            return True
        deadline = clock.now() + seconds
        with self._waiting_for(number):
            while not self._ask(number, "host", _LOOK_SECONDS if is_over else seconds):
                if (has_come := bool(is_over and is_over())) or clock.now() >= deadline:
                    self._link.tell("resume", work=number)
                    return has_come
        return True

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
        elif surely and number not in self._touched:
            self._touched.add(number)
            self._link.tell("touch", work=number, location=frames.here(), stack=frames.stack())

    def pause(self, failure: frames.Failure | None) -> bool:
        with suppress(OSError):
            with suppress(torch.distributed.DistBackendError), torch_private.plain_tensors():
                streams.catch_up()
            self._link.tell("pause", failure=failure, is_alone=self._is_alone())
        return not self._is_stopped

    def leave(self, failure: frames.Failure | None, *, linger: bool) -> None:
        # A verdict that arrives now is already on record, and must not spoil the clean-up.
        with suppress(OSError, EOFError):
            if not failure:
                with suppress(torch.distributed.DistBackendError):
                    self.finish_all()
            number = next(_numbers)
            self._link.tell("leave", failure=failure, work=number, is_alone=self._is_alone())
            if linger:
                self._link.reply_to(number, _LINGER_SECONDS)
        self.disconnect()

    def disconnect(self) -> None:
        joined.remove(self)
        self.abandon()
        self._link.close()
        if not joined:
            last_words.cancel()

    def _finish_one(self, number: int, waiter: str) -> bool:
        if waiter == "nothing" and number in self._waiting:
            return False
        with self._waiting_for(number):
            work = self._pending.get(number)
            if work is None:
                return True
            reply = self._ask(number, waiter)
            if not reply or not reply.done:
                return False
            self._forget(number)
            work.deliver(reply.parcels, self._rank)
            return True

    @contextmanager
    def _waiting_for(self, number: int) -> Iterator[None]:
        with self._finished:
            self._finished.wait_for(lambda: number not in self._waiting)
            self._waiting[number] = threading.get_ident()
        try:
            yield
        finally:
            with self._finished:
                del self._waiting[number]
                self._finished.notify_all()

    def _ask(self, number: int, waiter: str, seconds: float | None = None) -> Reply | None:
        is_whole = self._threads.intersection(sys._current_frames()) <= set(self._waiting.values())
        stack = frames.stack() if is_whole and waiter != "nothing" else None
        with suppress(ConnectionError):  # reading then finds the same end
            self._link.tell(
                "wait", work=number, waiter=waiter, stack=stack, is_alone=self._is_alone()
            )
        return self._reply_to(number, seconds)

    def _reply_to(self, number: int, seconds: float | None = None) -> Reply | None:
        try:
            reply = self._link.reply_to(number, seconds)
        except (EOFError, ConnectionError):
            reply = Reply(True, "The simulated cluster has ended.", {})
        if reply and reply.error:
            self._is_stopped = True
            self._forget(number)
            raise torch.distributed.DistBackendError(reply.error)
        return reply

    def _is_alone(self) -> bool:
        return sys._current_frames().keys() <= {threading.get_ident(), *self._waiting.values()}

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
