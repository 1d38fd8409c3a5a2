"""Fork servers that outlast one torchrun, and serve those of all the tests in a pytest.

Only an ancestor can adopt a process. So such a rank's parent is a fork that waits for it, and
tells torchrun its status. The rank is given torchrun's id as that of its parent.
"""

from __future__ import annotations

import marshal
import os
import select
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from _fastci.forkserver.pool import Launch, kind_of, seeds_for, source_of, start_server


def can_serve(launch: Launch) -> bool:
    """A rank in a session of its own does not show whose fork it is."""
    variables = launch.environment.keys()
    needed = {"FASTCI_HASTEN", "FASTCI_LOGS", "TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE"}
    return launch.new_session and variables >= needed


def fork_rank(launch: Launch, process: Any, on_shared_seed: Callable[[], object]) -> int | None:
    """`process` is the `Popen` that is to stand for it. None if it must start as usual."""
    variables = launch.environment
    rank, ranks = int(variables["LOCAL_RANK"]), int(variables["LOCAL_WORLD_SIZE"])
    count = seeds_for(ranks, variables)
    kind = blake2b(ascii(kind_of(launch)).encode(), digest_size=5).hexdigest()
    addresses = [f"{variables['FASTCI_LOGS']}/{kind}-{number}" for number in range(count)]
    answer, theirs = socket.socketpair()
    with theirs, suppress(OSError):
        for address in () if rank else addresses:  # so that they load at the same time
            _ensure_server(address, launch)
        # Rank 0 need not have the same seed in every launch.
        with _connect(addresses[(source_of(rank, count) + os.getpid()) % count]) as server:
            request = marshal.dumps(tuple(launch._replace(parent=os.getpid())))
            socket.send_fds(server, [request], [theirs.fileno(), *launch.descriptors.values()])
    pid, space, status = answer.recv(32).partition(b" ")
    if not pid:
        answer.close()
        return None
    if count < ranks:
        on_shared_seed()
    _await_status(process, answer, space + status)
    return int(pid)


def _await_status(process: Any, answer: socket.socket, heard: bytes) -> None:
    def has_ended(seconds: float | None) -> bool:
        if process.returncode is None and (heard or select.select([answer], [], [], seconds)[0]):
            with answer:
                process.returncode = int(heard or answer.recv(32) or -9)  # its parent was killed
        return process.returncode is not None

    def wait(timeout: float | None = None) -> Any:
        if not has_ended(None if timeout is None else max(timeout, 0)):
            raise subprocess.TimeoutExpired(process.args, timeout or 0)
        return process.returncode

    process.wait, process.poll = wait, lambda: process.returncode if has_ended(0) else None


def _connect(address: str) -> socket.socket:
    server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        server.connect(address)
    except OSError:
        server.close()
        raise
    return server


def _ensure_server(address: str, launch: Launch) -> None:
    try:
        _connect(address).close()
    except OSError:  # there is none yet, or it has been idle for too long
        with suppress(FileNotFoundError):
            os.unlink(address)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
            requests.bind(address)
            start_server(launch, requests, new_session=True)
