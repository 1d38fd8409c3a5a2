"""Keeps a copy of pytest as it is after collection, so that a later batch of tests is a fork.

The first batch runs in the process that was started, as under plain pytest. The copy is no child
of that process, waits on its connection to FastCI, and ends when that is closed.
"""

from __future__ import annotations

import os
import signal
import sys
import warnings
from typing import Any

from _fastci.plugin import channel, ranks
from _fastci.plugin.random_state import RandomState
from _fastci.runtime.real_os import content, real
from _fastci.trace import tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder

_random = RandomState()  # before any conftest is loaded


class Checkpoint:
    def __init__(self) -> None:
        self._connection: int | None = None

    def take(self) -> dict[str, Any] | None:
        """Returns None at once. It returns again in each fork, with what FastCI has asked for."""
        with tracing.paused(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of threads, which are counted below
            if not _can_be_copied():
                return None
            recorder.work_for(SESSION)
            _random.save()
            connection = channel.connect()
            if _fork_an_orphan(os.setsid):
                asked = _serve(connection)
                self._resume(asked["number"])
                return asked
        # Only now: OpenBLAS stops its threads at a fork, and starts them again when it needs them.
        if len(real.listdir("/proc/self/task")) == 1:
            self._connection = connection
        else:
            channel.send(connection, {"type": "Unforkable"})
            real.close(connection)
        return None

    def announce(self) -> None:
        """Once it is certain that this process will not start again."""
        if self._connection is not None:
            size = ranks.launched_together() or 1
            channel.send(self._connection, {"type": "Forkable", "ranks": size})
            real.close(self._connection)

    def _resume(self, number: int) -> None:
        _random.restore()
        if devices := sys.modules.get("_fastci_devices"):
            devices.resume(launch=number)
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if has_store and os.environ.get("RANK") == "0" and _fork_an_orphan():
            _host_torchruns_store()


def _can_be_copied() -> bool:
    """Nothing that a fork would lose or share may have been started."""
    torch: Any = sys.modules.get("torch")
    threading: Any = sys.modules["threading"]
    is_launched = "FASTCI_LAUNCHER" in os.environ
    if is_launched and not ("TORCHELASTIC_RUN_ID" in os.environ and torch):
        return False
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False) or (
        distributed and distributed.is_initialized()
    ):
        return False
    return threading.active_count() == 1 and not _has_children() and _has_memory_for_copies()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_memory_for_copies() -> bool:
    """At worst, the tests write to every page that a copy shares with them."""

    def kilobytes(file: str, name: bytes) -> int:
        return int((content(file, 1 << 16) or b"").partition(name)[2].split()[0])

    copies = kilobytes("/proc/self/status", b"VmRSS:") * (ranks.launched_together() or 1)
    return 2 * copies < kilobytes("/proc/meminfo", b"MemAvailable:")


def _fork_an_orphan(prepare: Any = bool) -> bool:
    """True in the orphan. A test that counts or waits for its children must not find it."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    prepare()
    if os.fork():
        os._exit(0)
    return True


def _serve(connection: int) -> dict[str, Any]:
    """Returns only in a fork, which leads a process group of its own."""
    try:
        while asked := channel.receive(connection):
            if not (fork := os.fork()):
                os.setsid()
                channel.send(connection, {"type": "Forked", "pid": real.getpid()})
                real.close(connection)
                return dict(asked)
            status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
            channel.send(connection, {"type": "Exited", "status": status})
    except BaseException:  # whatever it is, this copy must not go on to run tests
        os._exit(1)
    os._exit(0)


def _host_torchruns_store() -> None:
    """torchrun has exited. Its store has to outlive a process group, and goes with the fork's."""
    try:
        from torch.distributed.elastic.utils.distributed import create_c10d_store

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        _store = create_c10d_store(True, address, port, wait_for_workers=False)
        signal.pause()
    finally:
        os._exit(0)
