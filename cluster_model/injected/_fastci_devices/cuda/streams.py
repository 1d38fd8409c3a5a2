"""Which streams still wait for communication that the host has run ahead of.

On a real GPU, `wait()` holds up a stream and not the host. Here it blocks the host too, until the
hub finds that this would deadlock. The work is then deferred: its outputs are written when a kernel
or the host needs them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from _fastci_devices.build import native

_QUEUE_LENGTH = 1024  # a real host, too, blocks once it is about this many launches ahead

deferred: dict[int, Callable[[], object]] = {}  # work -> how the host waits for it
_behind: dict[int, set[int]] = {}  # stream or event -> works


def install() -> None:
    native.serve("follow(int follower, int leader) -> ()", _follow)
    native.serve("catch_up(int? mark) -> ()", catch_up)


def has_room() -> bool:
    return len(deferred) < _QUEUE_LENGTH


def defer(work: int, wait: Callable[[], object]) -> None:
    deferred[work] = wait
    native.library.fastci_set_ahead(True)


def hold(device: int | None, works: list[int]) -> None:
    _behind.setdefault(_current(device), set()).update(works)


def forget(work: int) -> None:
    if deferred.pop(work, None) and not deferred:
        _behind.clear()
        native.library.fastci_set_ahead(False)


def awaited(device: int | None) -> list[int]:
    """The works that must finish before the current stream starts anything."""
    return _works_before(_current(device)) if deferred else []


def catch_up(mark: int | None = None) -> None:
    """Wait for a stream or an event, or for all."""
    for work in sorted(deferred) if mark is None else _works_before(mark):
        if wait := deferred.get(work):
            wait()


def _follow(follower: int, leader: int) -> None:
    if works := _works_before(leader):
        _behind.setdefault(follower, set()).update(works)


def _works_before(mark: int) -> list[int]:
    return sorted(_behind.get(mark, set()) & deferred.keys())


def _current(device: int | None) -> int:
    return torch.cuda.current_stream(device).stream_id
