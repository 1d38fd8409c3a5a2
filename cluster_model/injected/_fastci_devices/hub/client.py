"""What a rank tells the hub about itself, and how it waits for the answers."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from _fastci_devices.hub import frames, launchers, stack_dump
from _fastci_devices.hub.connection import Connection, Reply, clock

# A wait on gloo or a store with less patience than this may be meant to time out.
SHORTEST_TIME_OUT = 60.0
_LOOK_SECONDS = 0.02

numbers = itertools.count()


class Client:
    def __init__(self, name: str, rank: int, size: int, *, reusable: bool, on_gloo: bool) -> None:
        self._hub, self.rank = Connection(), rank
        self._threads = {threading.main_thread().ident}  # those that may issue an operation
        self._waiting: dict[int, int] = {}  # work -> thread
        self._finished = threading.Condition()
        self._is_stopped = False
        self._first = next(numbers)
        launch, index = launchers.worker() or (None, None)
        self._hub.tell(
            "join",
            world=name,
            rank=rank,
            size=size,
            pid=os.getpid(),
            launch=launch if index == rank else None,
            reusable=reusable,
            on_gloo=on_gloo,
            stack_dump={
                "signal": stack_dump.SIGNAL,
                "file": stack_dump.prepare(),
                "foreign": frames.FOREIGN,
            },
        )

    def create_group(self, name: str, members: list[int], timeout: float, backend: str) -> None:
        group = {"name": name, "members": members, "location": frames.here()}
        self._hub.tell("create", group=group, timeout=timeout, backend=backend)

    def announce(self, blobs: Sequence[bytes] = (), **fields: object) -> int:
        self._threads.add(threading.get_ident())
        number, (location, caller) = next(numbers), frames.here_and_caller()
        unwinding = frames.failure(sys.exc_info()[1])
        self._hub.tell(
            "issue",
            blobs,
            work=number,
            location=location,
            caller=caller,
            stack=frames.stack(),
            unwinding=unwinding,
            **fields,
        )
        return number

    def await_peers(
        self,
        number: int,
        seconds: float,
        is_over: Callable[[], bool] | None = None,
        waiter: str = "host",
    ) -> bool:
        """Block in an operation that was only announced. False if that takes longer than `seconds`.

        The hub ends the wait when the peers have come, unless only `is_over` can tell.
        """
        if number < self._first:  # of a world that this rank has left
            return True
        deadline = clock.now() + seconds
        with self._waiting_for(number):
            while not self._ask(number, waiter, _LOOK_SECONDS if is_over else seconds):
                if (has_come := bool(is_over and is_over())) or clock.now() >= deadline:
                    self._hub.tell("resume", work=number)
                    return has_come
        return True

    def relay(self, calls: Sequence[tuple[list[bytes], dict[str, Any]]]) -> list[dict[int, bytes]]:
        """A `trees.Relay`."""
        works = [next(numbers) for _ in calls]
        for number, (blobs, fields) in zip(works, calls, strict=True):
            self._hub.tell("issue", blobs, work=number, is_internal=True, **fields)
            self._hub.tell("wait", work=number, waiter="host")
        return [reply.buffers for number in works if (reply := self._reply_to(number))]

    def report_step(self, gpu: int, busy: float | None) -> float:
        """Returns how many times slower the GPU is. A rank that is to hang gets no answer."""
        self._hub.tell("step", work=(number := next(numbers)), gpu=gpu, busy=busy)
        reply = self._reply_to(number)
        return reply.slowdown if reply else 1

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
            self._hub.tell(
                "wait", work=number, waiter=waiter, stack=stack, is_alone=self._is_alone()
            )
        return self._reply_to(number, seconds)

    def _reply_to(self, number: int, seconds: float | None = None) -> Reply | None:
        try:
            reply = self._hub.reply_to(number, seconds)
        except (EOFError, ConnectionError):
            reply = Reply(True, "The simulated cluster has ended.", {})
        if reply and reply.error:
            self._is_stopped = True
            raise torch.distributed.DistBackendError(reply.error)
        return reply

    def _is_alone(self) -> bool:
        return sys._current_frames().keys() <= {threading.get_ident(), *self._waiting.values()}
