"""Shows the hub when a rank waits for a key in a store, and which processes could set it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed

from _fastci_devices import settings
from _fastci_devices.distributed import lifecycle
from _fastci_devices.hub.client import SHORTEST_TIME_OUT

_dist: Any = torch.distributed
_LONGEST_KEYS = 100


def install() -> None:
    for kind in _dist.TCPStore, _dist.FileStore:
        kind.__init__ = _signing_in(kind.__init__)
    get, wait = _dist.Store.get, _dist.Store.wait

    @functools.wraps(get)
    def watched_get(store: Any, *arguments: Any, **options: Any) -> Any:
        _await_keys(store, "get", list(arguments))
        return get(store, *arguments, **options)

    @functools.wraps(wait)
    def watched_wait(store: Any, *arguments: Any, **options: Any) -> Any:
        if arguments and not options:
            _await_keys(store, "wait", *arguments[:2])
        return wait(store, *arguments, **options)

    _dist.Store.get, _dist.Store.wait = watched_get, watched_wait


def _signing_in(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def construct_and_sign_in(store: Any, *arguments: object, **options: object) -> None:
        construct(store, *arguments, **options)
        # torchrun shares its store with the job, but sets none of the job's keys.
        if (
            not sys._getframe(1)
            .f_globals.get("__name__", "")
            .startswith("torch.distributed.elastic")
        ):
            with suppress(OSError):
                os.makedirs(f"{_register_of(store)}/{os.getpid()}")

    return construct_and_sign_in


def _register_of(store: Any) -> str | None:
    """The folder that lists the processes which have opened a store."""
    while isinstance(store, _dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, _dist.TCPStore | _dist.FileStore):
        return None
    address = str(store.port) if isinstance(store, _dist.TCPStore) else os.path.abspath(store.path)
    return f"{settings.NOTES}/store-{zlib.crc32(os.fsencode(address))}"


def _await_keys(store: Any, verb: str, keys: Any, timeout: Any = None) -> None:
    world = lifecycle.whole_world()
    register = (
        world and threading.current_thread() is threading.main_thread() and _register_of(store)
    )
    if not world or not register or not isinstance(keys, list):
        return
    timeout = store.timeout if timeout is None else timeout
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
    if seconds < SHORTEST_TIME_OUT or store.check(keys):
        return
    number = world.announce(
        name=f"store.{verb}({', '.join(map(repr, keys))[:_LONGEST_KEYS]})",
        backend="store",
        group=f"store/{_dist.get_rank()}",
        members=[*range(_dist.get_world_size())],
        register=register,
    )
    if not world.await_peers(number, seconds, lambda: store.check(keys)):
        raise _dist.DistStoreError(f"wait timeout after {seconds * 1000:.0f}ms, keys: {keys}")
