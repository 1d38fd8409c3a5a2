"""Forks that go on as the process that they are copied from, rather than as its children."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from _fastci import forkserver
from _fastci.runtime.finalizers import has_process_group
from _fastci.runtime.real_os import content, real, resolved

Files = dict[int, os.stat_result]  # by descriptor
_OMP_PAUSE_SOFT = 1
_LOGS = resolved(os.environ["FASTCI_LOGS"])


def clonable_files(own: Container[int] = ()) -> Files | None:
    """The open files, or None if a clone would lose something, or share it with this process.

    Simulated GPUs are only memory. `own` are descriptors that the caller takes care of.
    """
    threading: Any = sys.modules.get("threading")
    if (
        has_process_group()
        or (threading and threading.active_count() > 1)
        or signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL
        or _has_children()
        or _has_shared_memory()
        or _has_native_threads()
    ):
        return None
    files = {}
    for descriptor in map(int, real.listdir("/proc/self/fd")):
        details = content(f"/proc/self/fdinfo/{descriptor}", 1 << 12)
        if descriptor in own or descriptor in forkserver.own_descriptors or not details:
            continue
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            is_log = real.readlink(f"/proc/self/fd/{descriptor}").startswith(_LOGS)
            if b"lock:" in details and not is_log:
                return None
            files[descriptor] = status
        elif descriptor > 2 and not (stat.S_ISCHR(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return None  # a pipe or a socket
    return files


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


def reopen(files: Files) -> None:
    """Clones must not share positions, nor such files as pytest captures in."""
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


def _has_shared_memory() -> bool:
    """Such as a lock or a value of `multiprocessing`."""
    with open("/proc/self/maps", errors="replace") as maps:
        return any(" rw-s " in line and _LOGS not in line for line in maps)


def _end_threads_of_openmp() -> None:
    """Those of torch's operators, for which a fork would wait. The next one starts them anew."""
    with open("/proc/self/maps", errors="replace") as maps:
        libraries = {line[line.index("/") : -1] for line in maps if "/libgomp" in line}
    for library in libraries:
        with suppress(OSError, AttributeError):  # it is older than OpenMP 5
            ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _has_native_threads() -> bool:
    """OpenBLAS's do not count: it stops them at a fork, and starts them again when it must."""
    if len(real.listdir("/proc/self/task")) == 1:
        return False
    _end_threads_of_openmp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.waitpid(os.fork() or os._exit(0), 0)
    return len(real.listdir("/proc/self/task")) > 1
