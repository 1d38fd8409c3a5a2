"""Whether anything depends on the collections of garbage with which a process ends."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
from contextlib import suppress
from inspect import GEN_SUSPENDED, getgeneratorstate
from types import CodeType, FunctionType, GeneratorType
from typing import Any
from weakref import ref

from _fastci.runtime import gc_tuning
from _fastci.runtime.paths import ProjectPaths
from _fastci.runtime.real_os import real, resolved

_were_found = False


def freeze_unless_finalizing(paths: ProjectPaths) -> None:
    if has_finalizers(paths):
        gc_tuning.thaw()
    elif gc_tuning.can_thaw:
        gc_tuning.freeze()


def prepare_for_exit(paths: ProjectPaths, is_child: bool) -> None:
    """After `atexit`. What is frozen then is still freed, unless it is in a cycle."""
    lists_leaks = is_child and "triton" in sys.modules  # on stderr, which a test may read
    with suppress(Exception):  # a test has left a mock in the way
        if not (lists_leaks or has_process_group() or _is_writing() or has_finalizers(paths)):
            gc_tuning.freeze()
            return
    gc_tuning.thaw()


def has_process_group() -> bool:
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    return bool(groups and getattr(groups, "is_initialized", bool)())


def classes_of(objects: list[Any]) -> dict[int, type]:
    """With their bases, and by address, since some cannot be hashed."""
    kinds = list(map(type, objects))
    distinct = dict(zip(map(object.__hash__, kinds), kinds, strict=True)).values()
    return {object.__hash__(base): base for kind in distinct for base in kind.__mro__}


def has_finalizers(paths: ProjectPaths) -> bool:
    """An object is alive, and not frozen, whose end would run the project's code. Or one was."""
    global _were_found
    if _were_found:
        return True

    def is_own(code: CodeType, names: dict[str, Any]) -> bool:
        """A script loses its `__file__` as it ends, and code given to `eval` has only that."""
        file = names.get("__file__") or code.co_filename
        return file[0] != "<" and bool(paths.relative(file))

    # Not by a walk over all classes, for which a fork would copy most of its pages.
    objects = gc_tuning.unfrozen_objects()
    defined = (vars(each).get("__del__") for each in classes_of(objects).values())
    callbacks = filter(None, [each.__callback__ for each in objects if type(each) is ref])
    functions = (each for each in (*defined, *callbacks) if type(each) is FunctionType)
    generators = [each for each in objects if type(each) is GeneratorType]
    paused: Any = (each.gi_frame for each in generators if getgeneratorstate(each) == GEN_SUSPENDED)
    _were_found = any(is_own(each.__code__, each.__globals__) for each in functions) or any(
        is_own(frame.f_code, frame.f_globals) for frame in paused
    )
    return _were_found


def _is_writing() -> bool:
    """To a file or a pipe that nobody has closed, so that some of it may be in a buffer."""
    if sys.platform != "linux":
        return True
    logs, written, read = resolved(os.environ["FASTCI_LOGS"]), set(), set()
    for descriptor in map(int, real.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            status, name = os.fstat(descriptor), real.readlink(f"/proc/self/fd/{descriptor}")
            is_pipe = stat.S_ISFIFO(status.st_mode)
            is_kept = stat.S_ISREG(status.st_mode) and status.st_nlink and not name.startswith(logs)
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                read.update([name] * is_pipe)  # one with both ends here wakes an event loop
            elif descriptor > 2 and (is_pipe or is_kept):
                written.add(name)
    return bool(written - read)
