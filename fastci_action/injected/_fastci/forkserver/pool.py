"""A launcher's fork servers.

Forks of one process share its hash seed, and so the order of their sets, which would hide code
that relies on all ranks having the same. So ranks that run together come from different ones.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import re
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

# Read by Python or a compiled library as it loads.
READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|LANG|TZ$|MALLOC_|G?OMP_|KMP_|MKL|OPENBLAS|NPY_|ATEN|C10|GLOG|COV|FASTCI_"
    r"|PYTORCH|TORCH(?!ELASTIC|_NCCL))"
)
_INHERITED = re.compile(rb"^(?:Umask|[UG]id|SigBlk|SigIgn|Cpus_allowed):.*", re.MULTILINE)
_MOST_SERVERS = 8  # each takes the memory of a new interpreter. More ranks take turns.
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_libc = ctypes.CDLL(None)


class Launch(NamedTuple):
    command: list[str]
    flags: list[str]  # the interpreter's own
    environment: dict[str, str]
    folder: str
    descriptors: dict[int, int]  # the child's number, and the launcher's
    new_session: bool
    parent: int = 0  # the launcher's id, if it cannot adopt the rank


def seeds_for(ranks: int, environment: dict[str, str]) -> int:
    """How many servers so many ranks need."""
    if environment.get("PYTHONHASHSEED", "").isdecimal():
        return 1
    return min(ranks, _MOST_SERVERS, int(environment.get("FASTCI_HASH_SEEDS", ranks)))


def source_of(rank: int, count: int) -> int:
    """By the sum of its digits, so that ranks a power of two apart seldom have the same."""
    return (rank + source_of(rank // count, count)) % count if rank and count > 1 else 0


class Pool:
    def __init__(self, on_shared_seed: Callable[[], object] = bool) -> None:
        self._on_shared_seed = on_shared_seed
        self._lock = threading.Lock()
        self._kind: object = None
        self._servers: list[tuple[int, socket.socket]] = []
        self._ranks: dict[int, int | None] = {}  # by id, with that of their server if any
        self._most_ranks = 2

    def fork(self, launch: Launch, expected: int) -> int | None:
        """`expected` is how many ranks the launcher is known to start together.

        None if there is no server to spare: waiting for one would hold up the other ranks.
        """
        with self._lock, suppress(OSError):
            if (kind := (kind_of(launch), os.getpgrp())) != self._kind:
                self._close()
                self._kind, self._most_ranks = kind, 2
            ended = [pid for pid in self._ranks if not os.path.exists(f"/proc/{pid}")]
            for pid in ended:
                del self._ranks[pid]
            if ended or not self._servers:  # a new launch, in which rank 0 is to have another seed
                ranks = max(self._most_ranks, len(self._ranks) + expected)
                missing = seeds_for(ranks, launch.environment) - len(self._servers)
                self._servers += [_start_server(launch) for _ in range(missing)]
                self._servers = self._servers[1:] + self._servers[:1]
            return self._fork_least_used(launch)
        return None

    def note_fresh(self, pid: int) -> None:
        """The next launch will find a server for this rank too."""
        with self._lock:
            self._note(pid, None)

    def disown(self) -> None:
        for _, channel in self._servers:
            channel.close()
        self._lock, self._kind, self._servers, self._ranks = threading.Lock(), None, [], {}

    def _fork_least_used(self, launch: Launch) -> int | None:
        uses = Counter(self._ranks.values())
        server, channel = min(self._servers, key=lambda each: uses[each[0]])
        if uses[server]:
            if len(self._servers) < seeds_for(len(self._ranks) + 1, launch.environment):
                return None
            server, channel = self._servers[source_of(len(self._ranks), len(self._servers))]
            self._on_shared_seed()
        if pid := ask(channel, marshal.dumps(tuple(launch)), *launch.descriptors.values()):
            self._note(pid, server)
        return pid

    def _note(self, pid: int, server: int | None) -> None:
        self._ranks[pid] = server
        self._most_ranks = max(self._most_ranks, len(self._ranks))

    def _close(self) -> None:
        while self._servers:
            pid, channel = self._servers.pop()
            channel.close()
            os.waitpid(pid, 0)


def kind_of(launch: Launch) -> object:
    """All that a process keeps from its start."""
    variables = {n: value for n, value in launch.environment.items() if READ_AT_START.match(n)}
    is_absolute = all(map(os.path.isabs, variables.get("PYTHONPATH", "/").split(os.pathsep)))
    inherited = _INHERITED.findall(_read("/proc/self/status")), _read("/proc/self/limits")
    return launch.flags, sorted(variables.items()), is_absolute or launch.folder, inherited


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def _worth_preloading() -> list[str]:
    """Every optimiser imports Dynamo, which takes as long as torch. So does Inductor."""
    return ["torch", "torch._dynamo", *{"torch._inductor.compile_fx"}.intersection(sys.modules)]


def _start_server(launch: Launch) -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return start_server(launch, theirs), ours


def start_server(launch: Launch, requests: socket.socket, new_session: bool = False) -> int:
    command = [sys.executable, *launch.flags, "-m", "_fastci.forkserver", *_worth_preloading()]
    folders = launch.environment.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(os.path.join(launch.folder, folder) for folder in folders)
    actions: Sequence[Any] = [
        (os.POSIX_SPAWN_DUP2, requests.fileno(), 0),
        *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)),
    ]
    environment = {**launch.environment, "PYTHONPATH": path}
    return os.posix_spawn(
        sys.executable, command, environment, file_actions=actions, setsid=new_session
    )


def ask(channel: socket.socket, request: bytes, *descriptors: int) -> int | None:
    """The rank answers with its id. If the server declines, nobody does."""
    answer, theirs = socket.socketpair()
    with answer, _adopting_orphans():
        with theirs:
            socket.send_fds(channel, [request], [theirs.fileno(), *descriptors])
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
