"""The one audit hook. Python calls each hook for every event, and some are very frequent."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType
    from typing import Any

    Listener = Callable[[str, tuple[Any, ...], FrameType | None], None]

_listeners: dict[str, list[Listener]] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """It is given the event, its arguments and the frame that raised it."""
    if not _listeners:
        sys.addaudithook(_on_audit)
    for event in events:
        _listeners.setdefault(event, []).append(listener)


def stop_listening(listener: Listener) -> None:
    for event, listeners in _listeners.items():
        _listeners[event] = [each for each in listeners if each != listener]


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event in _listeners:  # it is None once Python has cleared this module
        caller = sys._getframe().f_back
        for listener in _listeners[event]:
            listener(event, arguments, caller)
