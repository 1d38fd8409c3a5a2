"""A connection to the hub. `cluster_model._protocol` defines what is said on it."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Client
from types import SimpleNamespace
from typing import NamedTuple

from _fastci_devices import settings

# Out of reach of a test that mocks the `time` module, or of freezegun, which searches globals.
clock = SimpleNamespace(now=time.monotonic, cpu=time.process_time, sleep=time.sleep)


class Reply(NamedTuple):
    done: bool
    error: str | None
    buffers: dict[int, bytes]  # by the rank that sent them
    slowdown: float = 1


class Connection:
    """Any thread may use it. It has none of its own: one of those that wait does the reading."""

    def __init__(self) -> None:
        self._frames = Client(settings.HUB, "AF_UNIX")
        self._sending = threading.RLock()
        self._arrival = threading.Condition()
        self._is_being_read = False
        self._replies: dict[int, Reply] = {}

    def tell(self, verb: str, blobs: Sequence[bytes] = (), **fields: object) -> None:
        fields.update(verb=verb, session=settings.session(), at=clock.now(), blobs=len(blobs))
        # A file's name may not be valid Unicode.
        header = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
        with self._sending:
            for frame in header, *blobs:
                self._frames.send_bytes(frame)

    def reply_to(self, work: int, seconds: float | None = None) -> Reply | None:
        """None if the hub says nothing for that long."""
        while True:
            with self._arrival:
                if not self._arrival.wait_for(
                    lambda: work in self._replies or not self._is_being_read, seconds
                ):
                    return None
                if work in self._replies:
                    return self._replies.pop(work)
                self._is_being_read = True
            try:
                if seconds is not None and not self._frames.poll(seconds):
                    return None
                self._read_reply()
            finally:
                with self._arrival:
                    self._is_being_read = False
                    self._arrival.notify_all()

    def close(self) -> None:
        self._frames.close()

    def _read_reply(self) -> None:
        header = json.loads(self._frames.recv_bytes())
        buffers = {source: self._frames.recv_bytes() for source in header["sources"]}
        self._replies[header["work"]] = Reply(
            header["done"], header["error"], buffers, header["slowdown"]
        )


def tell_once(verb: str, blobs: Sequence[bytes] = (), **fields: object) -> None:
    """For what is said outside a world. A process that outlives the hub goes on without it."""
    with suppress(OSError), closing(Connection()) as hub:
        hub.tell(verb, blobs, **fields)
