"""Keeps a copy of pytest as it is after collection, so that a later batch of tests is a fork.

The first batch runs in the process that was started, as under plain pytest. The copy is no child
of that process, waits on its connection to FastCI, and ends when that is closed.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from _fastci import forkserver
from _fastci.forkserver import cloning, random_state
from _fastci.plugin import channel, ranks
from _fastci.plugin.startup_effects import StartupEffects
from _fastci.runtime.real_os import content, real
from _fastci.trace import tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder


def take(effects: StartupEffects, can_serve: Callable[[Any], bool]) -> dict[str, Any] | None:
    """Returns None at once. It returns again in each fork, with what FastCI has asked for.

    `can_serve` is given the files that a batch needs.
    """
    size = ranks.launched_together()
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "torch" in sys.modules
    with tracing.paused():
        if (size and not is_torchrun) or effects.has_clean_up or not _has_memory_for(size or 1):
            return None
        if (files := cloning.clonable_files()) is None:
            return None
        recorder.work_for(SESSION)
        restore_generators, connection = random_state.save(), channel.connect()
        channel.send(connection, {"type": "Forkable", "ranks": size or 1})
        if not cloning.fork_an_orphan(lambda: _leave(files)):
            real.close(connection)
            return None
        asked = _serve(connection, lambda wanted: effects.are_untouched and can_serve(wanted))
        cloning.reopen(files)
        restore_generators()
        for hook in forkserver.after_cloning:
            hook()
        if size:
            _stand_in_for_torchrun(asked["number"])
        return asked


def _leave(files: cloning.Files) -> None:
    """Before the first batch moves on in those, or its process group is stopped."""
    os.setsid()
    cloning.reopen(files)


def _has_memory_for(copies: int) -> bool:
    """At worst, the tests write to every page that a copy shares with them."""

    def kilobytes(file: str, name: bytes) -> int:
        return int((content(file, 1 << 16) or b"").partition(name)[2].split()[0])

    own = kilobytes("/proc/self/status", b"RssAnon:")
    return 2 * copies * own < kilobytes("/proc/meminfo", b"MemAvailable:")


def _serve(connection: int, is_willing: Callable[[Any], bool]) -> dict[str, Any]:
    """Returns only in a fork, which leads a process group of its own."""
    try:
        while asked := channel.receive(connection):
            if "number" not in asked:
                channel.send(connection, {"type": "Willing", "is_so": is_willing(asked["files"])})
                continue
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


def _stand_in_for_torchrun(launch: int) -> None:
    """It has exited. Its store has to outlive a process group, and ends with rank 0's fork."""
    if devices := sys.modules.get("_fastci_devices"):
        devices.join_launch(launch)
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_store and os.environ.get("RANK") == "0" and cloning.fork_an_orphan():
        try:
            from torch.distributed.elastic.utils.distributed import create_c10d_store

            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            _store = create_c10d_store(True, address, port, wait_for_workers=False)
            signal.pause()
        finally:
            os._exit(0)
