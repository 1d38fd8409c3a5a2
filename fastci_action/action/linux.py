"""What Linux offers to keep the Action's processes apart from the tests'. Others go without."""

import ctypes
import os
import signal
import sys
from pathlib import Path

from fastci_action.execute.cleanup import children_of

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def hide_memory() -> None:
    """Reading this process then takes capabilities that even a container's root lacks."""
    _prctl(_PR_SET_DUMPABLE, 0)


def private_copy(file: Path) -> str:
    """The path of a copy in this process's memory."""
    if sys.platform != "linux":
        return str(file)
    # conda's Python is built for a C library that is too old to give it `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"copy", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.write(descriptor, file.read_bytes())
    return f"/proc/self/fd/{descriptor}"


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes a child, in whatever session it is."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    while killed := [child for child in children_of(os.getpid()) if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _kill(process: int) -> bool:
    try:
        os.kill(process, signal.SIGKILL)
    except PermissionError:  # sudo started it
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
        if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments):
            raise OSError(ctypes.get_errno(), "prctl failed")
