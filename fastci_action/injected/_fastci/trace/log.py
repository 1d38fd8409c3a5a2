"""The files through which a project's processes report, one JSON value a line.

    LOGS/SESSION.jsonl          a process that runs tests: pytest, or a worker of pytest-xdist
    LOGS/SESSION/CHILD.jsonl    any process below it

Nothing is buffered, so a process that is killed has lost nothing.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from _fastci.runtime.real_os import is_locked, out_of_the_way, real


class Log:
    def __init__(self, folder: str) -> None:
        self.name = f"{real.getpid()}-{real.urandom(4).hex()}"
        self._stem = f"{folder}/{self.name}"
        self._descriptor: int | None = None

    def write(self, record: dict[str, object]) -> None:
        line = real.encode(record).encode() + b"\n"
        try:
            if self._descriptor is None:
                self._descriptor = self._open(".new")
                real.rename(self._stem + ".new", self._stem + ".jsonl")
            try:
                real.write(self._descriptor, line)
            except OSError:  # the process has closed every descriptor, as a daemon does
                self._descriptor = self._open(".jsonl")
                real.write(self._descriptor, line)
        except FileNotFoundError:
            return  # this process has outlived the run

    def _open(self, suffix: str) -> int:
        low = real.open(self._stem + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        descriptor = out_of_the_way(low)
        real.close(low)
        real.flock(descriptor, fcntl.LOCK_SH)  # held for as long as this process lives
        return descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                real.close(self._descriptor)


class Children:
    """The logs below one session."""

    def __init__(self, folder: str) -> None:
        real.mkdir(folder)
        self._folder = folder
        self._ended: set[str] = set()

    def active_since_last_asked(self) -> list[str]:
        """A worker that outlives a test may serve the next, so it counts for each."""
        active = [
            name
            for name in real.listdir(self._folder)
            if name.endswith(".jsonl") and name not in self._ended
        ]
        self._ended.update(name for name in active if not is_locked(f"{self._folder}/{name}"))
        return active
