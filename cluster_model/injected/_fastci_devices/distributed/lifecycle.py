"""Joins a world at init_process_group, and leaves it however the group or the process ends."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from _fastci_devices import settings, torch_private
from _fastci_devices.distributed import world
from _fastci_devices.distributed.world import World
from _fastci_devices.hub import connection, frames, launchers


@dataclass
class _Default:
    """The state of the default process group."""

    world: World | None = None  # joined only once NCCL or gloo is asked for
    backend: str | None = None  # if it is one of those, every rank is in the world from its start
    is_starting: bool = False
    starts: int = 0


_default = _Default()
after_joining: list[Callable[[], None]] = []
before_leaving: list[Callable[[], None]] = []  # the default group, or life


def install() -> None:
    torch_private.wrap_distributed("init_process_group", _joining)
    torch_private.before_default_group_ends(_leave_default_world)
    launchers.report_deaths_in_spawn()
    _watch_multiprocessing()
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_disown_worlds)


def default_world() -> World | None:
    return _default.world


def whole_world() -> World | None:
    """The default group's, if all its ranks are in it."""
    return _default.world if _default.backend and not _default.is_starting else None


def world_of_gloo_group(store: Any, rank: int, size: int) -> World | None:
    if not _default.is_starting:
        return whole_world()
    try:
        return world_of_group(store, rank, size, is_subgroup=False) if _default.backend else None
    except RuntimeError:  # gloo can do with a store that has no `compare_set`
        return None


def world_of_group(store: Any, rank: int, size: int, *, is_subgroup: bool) -> World:
    if is_subgroup and dist.is_initialized():
        store, rank, size = torch_private.default_store(), dist.get_rank(), dist.get_world_size()
    elif not _default.is_starting:  # a group made by hand, beside or without the default one
        return World(_name_in(store), rank, size)
    if not _default.world:
        # torchrun's store outlives a process group.
        count = _default.starts if "TORCHELASTIC_RUN_ID" in os.environ else ""
        _default.world = _join_default(f"{_name_in(store)}/{count}", rank, size)
    return _default.world


def _join_default(name: str, rank: int, size: int, *, reusable: bool = False) -> World:
    return World(name, rank, size, reusable=reusable, on_gloo=_default.backend == "gloo")


def _name_in(store: Any) -> str:
    name: bytes = store.compare_set("fastci/world", "", uuid.uuid4().hex)
    return name.decode()


def _joining(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_process_group(*arguments: object, **options: object) -> None:
        if dist.is_initialized():
            return init(*arguments, **options)  # torch refuses
        given = inspect.signature(init).bind(*arguments, **options).arguments
        _default.is_starting = True
        _default.starts += 1
        try:
            _default.backend = _watched_backend(given.get("backend"), given.get("device_id"))
            if _default.backend:
                _join_before_rendezvous(given)
            init(*arguments, **options)
        except BaseException:
            _leave_default_world()
            raise
        finally:
            _default.is_starting = False
        for tell in after_joining:
            tell()
        return None

    return init_process_group


def _watched_backend(backend: str | None, device: object) -> str | None:
    if torch_private.uses_nccl(backend, device):
        return "nccl" if settings.GPUS else None
    return "gloo" if backend is None or "gloo" in str(backend).lower() else None


def _join_before_rendezvous(given: dict[str, Any]) -> None:
    """A TCP store blocks until every rank has come. Wait at the hub instead, where that is seen."""
    place = _place_on_network(given)
    if not place:
        return
    port, rank, size = place
    _default.world = _join_default(f"port/{port}", rank, size, reusable=True)
    seconds = (given.get("timeout") or timedelta(minutes=10)).total_seconds()
    number = _default.world.announce(name="init_process_group", group="", members=[*range(size)])
    if not _default.world.await_peers(number, seconds):
        raise dist.DistStoreError(f"Timed out after {seconds:g} seconds waiting for clients.")


def _place_on_network(given: dict[str, Any]) -> tuple[int, int, int] | None:
    """(port, rank, world size). None for another kind of store, or for what torch will refuse."""
    try:
        url = urlparse(given.get("init_method") or "env://")
        if given.get("store") is not None or url.scheme not in ("env", "tcp"):
            return None
        known: dict[str, Any] = {"port": url.port}
        if url.scheme == "env":
            names = {"port": "MASTER_PORT", "rank": "RANK", "world_size": "WORLD_SIZE"}
            known = {key: os.environ.get(name) for key, name in names.items()}
        known.update({key: values[0] for key, values in parse_qs(url.query).items()})
        known.update(
            {key: given[key] for key in ("rank", "world_size") if given.get(key, -1) != -1}
        )
        port, rank, size = (int(known[key]) for key in ("port", "rank", "world_size"))
    except (KeyError, TypeError, ValueError):
        return None
    return (port, rank, size) if size > 1 and 0 <= rank < size else None


def _leave_default_world() -> None:
    for tell in before_leaving:
        tell()
    leaving, _default.world = _default.world, None
    if leaving in world.joined:
        failure = frames.failure(sys.exc_info()[1] or _uncaught())
        leaving.leave(failure, linger=failure is not None and not _default.is_starting)


def _watch_multiprocessing() -> None:
    """Its children catch their own exceptions, and those that were forked skip `atexit`."""
    run = BaseProcess.run

    @functools.wraps(run)
    def run_and_report(process: BaseProcess) -> None:
        failure = None
        try:
            run(process)
        except BaseException as error:
            failure = frames.failure(error)
            raise
        finally:
            _end(failure, linger=failure is not None)

    BaseProcess.run = run_and_report  # type: ignore[method-assign, assignment]


def _at_exit() -> None:
    launchers.report_deaths_in_torchrun(_uncaught())
    _end(frames.failure(_uncaught()), linger=True)  # the exit status is not known here


def _end(failure: frames.Failure | None, *, linger: bool) -> None:
    for tell in before_leaving:
        tell()
    for joined in list(world.joined):
        joined.leave(failure, linger=linger)
    if worker := launchers.worker():
        connection.tell_once("exit", launch=worker[0], index=worker[1], failure=failure)


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _disown_worlds() -> None:
    """A child that kept its parent's connection open would hide the parent's death."""
    for inherited in list(world.joined):
        inherited.disconnect()
    _default.world = None
