"""Finds the line of the project's own code that is behind a call or an exception."""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypedDict

from _fastci_devices import settings
from _fastci_devices.hub.stacks import PACKAGE, Sources

_LONGEST_DESCRIPTION = 200
_COPIES = ("cpu", "item", "tolist")
FOREIGN = [sys.prefix, sys.base_prefix, PACKAGE]
FOREIGN += filter(None, settings.variables.get("FASTCI_PATH", "").split(":"))
_sources = Sources(settings.SOURCE_ROOT, FOREIGN)


class Failure(TypedDict):
    description: str
    location: str | None
    stack: list[str]


def here() -> str | None:
    return here_and_caller()[0]


def here_and_caller() -> tuple[str | None, str | None]:
    lines = _in_project(traceback.walk_stack(sys._getframe()))
    return next(lines, None), next(lines, None)


def stack() -> list[str]:
    return _stack_of(traceback.walk_stack(sys._getframe()))


def is_copy_discarded() -> bool:
    """Whether the statement being run is such as `x.cpu()`, whose value nothing can see."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((f for f in frames if not f.f_code.co_filename.startswith(PACKAGE)), None)
    if not frame:
        return False
    steps = [each for each in dis.get_instructions(frame.f_code) if each.opname != "PRECALL"]
    return any(
        load.argval in _COPIES
        and load.opname in ("LOAD_METHOD", "LOAD_ATTR")
        and load.offset < frame.f_lasti < after.offset
        and after.opname == "POP_TOP"
        for load, after in zip(steps, steps[2:], strict=False)
    )


def failure(error: BaseException | None) -> Failure | None:
    if isinstance(error, SystemExit):
        if not error.code:
            return None
        # torch.multiprocessing.spawn turns a worker's exception into an exit.
        error = error.__context__ or error
    if error is None or isinstance(error, GeneratorExit):
        return None
    summary = str(error).strip().partition("\n")[0][:_LONGEST_DESCRIPTION]
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return Failure(
        description=f"raised {type(error).__name__}" + (f" ({summary})" if summary else ""),
        location=next(_in_project(frames), None),
        stack=_stack_of(frames),
    )


def _in_project(frames: Iterable[tuple[FrameType, int]]) -> Iterator[str]:
    for frame, line in frames:
        if path := _sources.project_path(frame.f_code.co_filename):
            yield f"{path}:{line}"


def _stack_of(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _sources.stack((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
