"""Spares a process the collections of garbage that only walk over its libraries.

With torch and Dynamo they take about half a second as those load, and a whole one as Python ends.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from types import GeneratorType

from _fastci.imports import SLOW_IMPORTS, around_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_FROZEN_BY_PYTHON = 10_000  # 3.12 starts with a few hundred
# Their finalisers free only what ends with the process.
_TRANSIENT = ("torch.library", "torch._library", "torch.multiprocessing.reductions", "triton")


def start() -> None:
    for name in SLOW_IMPORTS:
        around_import(name, _without_collections)
    atexit.register(_skip_last_collections)  # the first registered runs last


def spare_pytest_its_collections(config: Any) -> None:
    """They bring warnings to light, which matter only where a filter makes errors of them."""
    key = getattr(sys.modules.get("_pytest.unraisableexception"), "gc_collect_iterations_key", None)
    filters = [*config.getini("filterwarnings"), *(config.getoption("pythonwarnings", None) or ())]
    if key and not any(each.strip().startswith("e") for each in (*filters, *sys.warnoptions)):
        config.stash[key] = 0


def _without_collections(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    if not gc.isenabled():
        return execute(module)
    gc.disable()
    try:
        execute(module)
    finally:
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()  # with the next call, this makes all objects old without a look at them
            gc.unfreeze()
        gc.enable()


def _skip_last_collections() -> None:
    """Unless they have something to finish, such as a file that was left open."""
    if "torch" not in sys.modules or _holds_devices():
        return
    for stream in filter(None, (sys.stdout, sys.stderr)):  # first, as Python would
        if not getattr(stream, "closed", True):
            with suppress(OSError):  # Python tries again, and reports it
                stream.flush()
    objects = gc.get_objects()
    kinds = set(filter(_has_finaliser, set(map(type, objects))))
    if all(_is_finished(each) for each in objects if type(each) in kinds):
        gc.freeze()
        # nanobind, which Triton is built with, would list what was not collected.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _holds_devices() -> bool:
    """A process group or a real GPU may have threads that only its destructor stops."""
    groups: Any = sys.modules.get("torch.distributed")
    uses_gpu = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
    has_group = groups and groups.is_available() and groups.is_initialized()
    return bool(has_group or (uses_gpu and "_fastci_devices" not in sys.modules))


def _has_finaliser(kind: type) -> bool:
    owners = (base for base in kind.__mro__ if "__del__" in vars(base))
    return any(not str(base.__module__).startswith(_TRANSIENT) for base in owners)


def _is_finished(held: Any) -> bool:
    if type(held) is GeneratorType:
        return held.gi_frame is None
    if not isinstance(held, io.IOBase):
        return False
    try:
        if held.closed or not held.writable():
            return True
        if is_standard := held.fileno() <= 2:
            held.flush()
        return is_standard
    except (AttributeError, OSError, ValueError):  # it has no file
        return isinstance(held, (io.StringIO, io.BytesIO, io.TextIOWrapper))
