"""Forks that go on as the process that they are copied from, rather than as its children."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Container
from typing import Any

from _fastci.runtime.real_os import content, real


def can_be_cloned() -> bool:
    """Nothing that a fork would lose may have been started. Simulated GPUs are only memory."""
    distributed: Any = sys.modules.get("torch.distributed.distributed_c10d")
    has_group = distributed and getattr(distributed, "is_initialized", bool)()
    threading: Any = sys.modules.get("threading")
    has_threads = threading and threading.active_count() > 1
    return not (has_group or has_threads or _has_children() or _has_native_threads())


def fork_an_orphan(prepare: Callable[[], object] = bool) -> bool:
    """True in the orphan, once it has been adopted. This process keeps no child."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    prepare()
    middle = real.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        real.sleep(0.001)
    return True


def open_files(besides: Container[int]) -> dict[int, os.stat_result] | None:
    """By descriptor. None if there is a pipe or a socket, which clones cannot each have."""
    files = {}
    for descriptor in map(int, real.listdir("/proc/self/fd")):
        if descriptor in besides or not os.path.lexists(f"/proc/self/fd/{descriptor}"):
            continue
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            files[descriptor] = status
        elif not (stat.S_ISCHR(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return None
    return files


def reopen(files: dict[int, os.stat_result]) -> None:
    """Clones that run at once must not share positions, nor such files as pytest captures in."""
    copies: dict[int, int] = {}
    for descriptor, status in files.items():
        path = f"/proc/self/fd/{descriptor}"
        if not os.path.lexists(path):  # a handler of forks has closed it
            continue
        if (flags := fcntl.fcntl(descriptor, fcntl.F_GETFL)) & os.O_APPEND:
            continue
        if status.st_ino not in copies:
            if status.st_nlink:
                own = real.open(path, flags & os.O_ACCMODE)
            else:
                with tempfile.TemporaryFile() as file:
                    file.write(content(path) or b"")
                    own = os.dup(file.fileno())
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            copies[status.st_ino] = own
        os.dup2(copies[status.st_ino], descriptor, os.get_inheritable(descriptor))
    for own in copies.values():
        real.close(own)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_native_threads() -> bool:
    """OpenBLAS's do not count: it stops them at a fork, and starts them again when it must."""
    if len(real.listdir("/proc/self/task")) == 1:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.waitpid(os.fork() or os._exit(0), 0)
    return len(real.listdir("/proc/self/task")) > 1
