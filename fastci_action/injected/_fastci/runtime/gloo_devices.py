"""Spares a job's gloo subgroups the waits of their device, the thread that serves their sockets.

It takes up to 10 ms to let go of each socket, and to end. Megatron-LM makes subgroups in each test.
So they share one device, and are closed in the background.
"""

from __future__ import annotations

import _thread
import atexit
import os
from time import sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SETTINGS = "GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT", "TORCH_GLOO_LAZY_INIT"
_TICK_SECONDS, _MOST_TICKS = 0.002, 2500
_closing: set[object] = set()


def share(c10d: Any) -> None:
    from functools import wraps
    from weakref import WeakKeyDictionary, finalize

    gloo: Any = vars(c10d).get("ProcessGroupGloo")
    if not hasattr(gloo, "_Options"):
        return
    create, create_group = gloo.__init__, c10d._new_process_group_helper
    kept: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()  # by default group
    made: list[object] = []

    def __init__(self: Any, *arguments: Any, **given: Any) -> None:
        job = c10d._world.default_pg
        is_torchs_call = len(arguments) == 3 and given.keys() == {"timeout"}
        if not is_torchs_call or type(job) is not c10d.ProcessGroup:
            create(self, *arguments, **given)
            return
        if job not in kept:
            finalize(job, _await_closing).atexit = False
        known, key = kept.setdefault(job, {}), (os.getpid(), *map(os.getenv, _SETTINGS))
        if key in known:
            options = gloo._Options()
            (options._devices, options._threads), options._timeout = known[key], given["timeout"]
            create(self, *arguments, options)
        else:
            create(self, *arguments, **given)
            known[key] = self.options._devices, self.options._threads
        made.append(self)

    @wraps(create_group)
    def create_and_hold(*arguments: Any, **given: Any) -> Any:
        try:
            group, store = create_group(*arguments, **given)
            if made:
                finalize(group, close, made[:], os.getpid()).atexit = False
            return group, store
        finally:
            made.clear()

    def close(backends: list[object], owner: int) -> None:
        """At the end of the job they close at once, so that it leaves nothing open."""
        if owner == os.getpid() and c10d._world.default_pg is not None:
            _closing.add(mark := object())
            _thread.start_new_thread(_let_go, (backends, mark))

    gloo.__init__, c10d._new_process_group_helper = __init__, create_and_hold
    atexit.register(_await_closing)
    os.register_at_fork(after_in_child=_closing.clear)


def _let_go(backends: list[object], mark: object) -> None:
    sleep(_TICK_SECONDS)  # until the group has, so that this is the last to hold them
    backends.clear()
    _closing.remove(mark)


def _await_closing() -> None:
    """Not for ever: a collection of garbage could call this in a thread that it waits for."""
    for _ in range(_MOST_TICKS):
        if not _closing:
            return
        sleep(_TICK_SECONDS)
