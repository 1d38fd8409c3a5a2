"""Tests whose ranks are each a pytest, started by a launcher or by the test itself."""

from __future__ import annotations

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from _fastci.runtime.real_os import content, is_locked, real

_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 30  # with a rank that may be waiting for this process to exit
_SILENT = "A rank that ran pytest's command line again died or hung before it gave a result"
_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "WORLD_SIZE",
)


def _pause(error: BaseException | None) -> bool:
    """Lets the simulated cluster judge the ranks that wait for this one."""
    devices = sys.modules.get("_fastci_devices")
    return not devices or bool(devices.pause(error))


def _append(path: str, data: bytes) -> None:
    descriptor = real.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    real.write(descriptor, data)
    real.close(descriptor)


class Lockstep:
    """Keeps a launcher's ranks in the same test, or one's failure would be the next test's too."""

    def __init__(self, logs: str) -> None:
        self.size = int(next(filter(None, map(os.environ.get, _SIZES)), 1))
        self._path, self._rounds = f"{logs}/lockstep", 0

    def can_go_on(self, error: BaseException | None, is_late: bool) -> bool:
        """Waits for all ranks, which all get the same answer. Once they differ, they start anew."""
        is_sound = _pause(error) and not is_late
        _append(self._path, b"x" if not is_sound else b"f" if error else b".")
        start, self._rounds = self._rounds * self.size, self._rounds + 1
        while real.stat(self._path).st_size < start + self.size:
            real.sleep(_POLL_SECONDS)
        return set((content(self._path) or b"")[start : start + self.size]) in ({*b"."}, {*b"f"})


class Reruns:
    """Ranks that a test starts by running pytest's command line again, as Lightning does."""

    def __init__(self, logs: str, session: str) -> None:
        self._log, self._folder = f"{logs}/{session}.jsonl", f"{logs}/{session}.reruns"

    def join(self) -> str:
        """In such a rank. Returns the test that started it."""
        with suppress(FileExistsError):
            real.mkdir(self._folder)
        # Locked for as long as this process lives, and before the leader can see it.
        hidden = f"{self._folder}.{real.getpid()}"
        real.flock(real.open(hidden, os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)
        real.rename(hidden, f"{self._folder}/{real.getpid()}")
        with open(self._log, "rb") as log:
            starts = [line for line in log if line.startswith(b'{"type": "Started"')]
        return str(json.loads(starts[-1])["id"]) if starts else ""

    def report(self, verdict: dict[str, object], error: BaseException | None) -> None:
        _pause(error)
        _append(f"{self._folder}/{real.getpid()}", real.encode(verdict).encode() + b"\n")

    def verdicts(self, error: BaseException | None) -> list[dict[str, Any]] | None:
        """In the pytest that ran the test. None if it started no such rank."""
        try:
            ranks = real.listdir(self._folder)
        except FileNotFoundError:
            return None
        _pause(error)
        return list(self._wait_for(ranks, real.monotonic() + _PATIENCE_SECONDS))

    def _wait_for(self, ranks: list[str], deadline: float) -> Iterator[dict[str, Any]]:
        for pid in ranks:
            path = f"{self._folder}/{pid}"
            while not content(path) and is_locked(path) and real.monotonic() < deadline:
                real.sleep(_POLL_SECONDS)
            yield json.loads(content(path) or "0") or {"outcome": "failed", "message": _SILENT}
