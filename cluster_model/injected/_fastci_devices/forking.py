"""Starts a launcher's ranks as forks of a process that has already imported torch.

A rank must not be able to tell. It is the launcher's own child, with the arguments, variables,
folder and descriptors that the launcher gave. Whatever a fork cannot be given starts as usual.
`warm.py` is the other end.
"""

from __future__ import annotations

import _posixsubprocess
import ctypes
import itertools
import marshal
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from _fastci_devices import settings

# Read by Python or a compiled library as it loads.
READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|LANG|TZ$|MALLOC_|G?OMP_|KMP_|MKL|OPENBLAS|NPY_|ATEN|C10|GLOG|COV|FASTCI_"
    r"|PYTORCH|TORCH(?!ELASTIC|_NCCL))"
)
_INHERITED = re.compile(rb"^(?:Umask|[UG]id|SigBlk|SigIgn|Cpus_allowed):.*", re.MULTILINE)
_MOST_DESCRIPTORS = 200  # a message on a Unix socket holds 253
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_libc = ctypes.CDLL(None)
_fork_exec: Any = _posixsubprocess.fork_exec
is_rank = False  # its own children are loaders and writers, too few to pay for a warm process


class Launch(NamedTuple):
    command: list[str]
    flags: list[str]  # the interpreter's own
    environment: dict[str, str]
    folder: str
    descriptors: dict[int, int]  # the child's number, and the launcher's
    new_session: bool


def install() -> None:
    if settings.FORKS_RANKS:
        vars(_posixsubprocess)["fork_exec"] = vars(subprocess)["_fork_exec"] = _start
        os.register_at_fork(after_in_child=_pool.disown)


def _start(*arguments: Any) -> Any:
    launch = None if is_rank else _launch_of(*arguments)
    return (launch and _pool.fork(launch)) or _fork_exec(*arguments)


def _launch_of(
    words: Any, programs: Any, closes: bool, kept: Any, folder: Any, variables: Any, *more: Any
) -> Launch | None:
    """From the arguments of `fork_exec`, if they start a rank in a way that a fork can copy."""
    stdin, _, _, stdout, _, stderr, _, error_pipe, _, new_session, *rare = more
    command = list(map(os.fsdecode, words))
    is_plain = all(each is None or isinstance(each, bool) or each == -1 for each in rare)
    if not (is_plain and closes) or list(map(os.fsdecode, programs)) != [sys.executable]:
        return None
    entries = (os.fsdecode(each).partition("=") for each in variables or _own_variables())
    environment = {name: value for name, _, value in entries}
    flags = list(itertools.takewhile(re.compile("-[uBOs]+").fullmatch, command[1:]))
    entry, argument, *_ = (*command[1 + len(flags) :], "", "")
    is_worker = re.match(r".*from multiprocessing\.(spawn|forkserver) import", argument)
    # Only FastCI's plugin can make a pytest start again before its tests, should that be needed.
    is_fit = not argument.startswith("pytest") or environment.get("FASTCI_LAUNCHER") == "parent"
    is_program = is_fit if entry == "-m" else entry.endswith(".py")
    if not (is_worker if entry == "-c" else is_program and _is_one_of_many(environment)):
        return None
    if variables == [] or len(kept) > _MOST_DESCRIPTORS:
        return None
    descriptors = {number: number for number in kept if number != error_pipe}
    descriptors |= {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
    folder = os.path.abspath(os.fsdecode(folder or "."))
    return Launch(command, flags, environment, folder, descriptors, bool(new_session))


def _is_one_of_many(environment: dict[str, str]) -> bool:
    """Such a launcher starts its ranks once, and two cost no more than the warm processes."""
    ranks = environment.get("LOCAL_WORLD_SIZE") or environment.get("WORLD_SIZE", "")
    return "LOCAL_RANK" in environment and ranks.isdecimal() and int(ranks) > 2


def _own_variables() -> Iterator[bytes]:
    """Unlike `os.environ`, these include what compiled code has set."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
    return itertools.takewhile(bool, (entries[index] for index in itertools.count()))


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kind: object = None
        self._warm: list[tuple[int, socket.socket]] = []

    def fork(self, launch: Launch) -> int | None:
        with self._lock, suppress(OSError):
            if (kind := _kind_of(launch)) != self._kind:
                self._close()
                # Forks share the order of their sets. With two orders, ranks that wrongly rely
                # on having the same one still disagree.
                is_fixed = launch.environment.get("PYTHONHASHSEED", "").isdecimal()
                self._kind = kind
                self._warm = [_warm_up(launch) for _ in range(1 if is_fixed else 2)]
            self._warm = self._warm[1:] + self._warm[:1]
            return _ask(self._warm[0][1], launch) if self._warm else None
        return None

    def disown(self) -> None:
        for _, channel in self._warm:
            channel.close()
        self._lock, self._kind, self._warm = threading.Lock(), None, []

    def _close(self) -> None:
        while self._warm:
            pid, channel = self._warm.pop()
            channel.close()
            os.waitpid(pid, 0)


_pool = _Pool()


def _kind_of(launch: Launch) -> object:
    """All that a process keeps from its start."""
    variables = {n: value for n, value in launch.environment.items() if READ_AT_START.match(n)}
    is_absolute = all(map(os.path.isabs, variables.get("PYTHONPATH", "/").split(os.pathsep)))
    inherited = _INHERITED.findall(_read("/proc/self/status")), _read("/proc/self/limits")
    return launch.flags, variables, is_absolute or launch.folder, inherited, os.getpgrp()


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def _worth_preloading() -> list[str]:
    """Every optimiser imports Dynamo, which takes as long as torch. So does Inductor."""
    return ["torch", "torch._dynamo", *{"torch._inductor.compile_fx"}.intersection(sys.modules)]


def _warm_up(launch: Launch) -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, *launch.flags, "-m", "_fastci_devices", *_worth_preloading()]
    folders = launch.environment.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(os.path.join(launch.folder, folder) for folder in folders)
    actions: Sequence[Any] = [
        (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
        *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)),
    ]
    with theirs:
        environment = {**launch.environment, "PYTHONPATH": path}
        return os.posix_spawn(sys.executable, command, environment, file_actions=actions), ours


def _ask(channel: socket.socket, launch: Launch) -> int | None:
    """The rank answers with its id. If the warm process declines, nobody does."""
    answer, theirs = socket.socketpair()
    with answer, _adopting_orphans():
        with theirs:
            descriptors = [theirs.fileno(), *launch.descriptors.values()]
            socket.send_fds(channel, [marshal.dumps(tuple(launch))], descriptors)
        return int(answer.recv(32) or 0) or None


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """The rank's parent exits at once, and the kernel hands the rank to this process."""
    before = ctypes.c_int()
    _libc.prctl(_GET_SUBREAPER, ctypes.byref(before))
    if _libc.prctl(_SET_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError("this kernel has no sub-reapers")
    try:
        yield
    finally:
        _libc.prctl(_SET_SUBREAPER, ctypes.c_ulong(before.value))
