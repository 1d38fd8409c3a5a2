"""torchrun's end of a shared start: it starts a few pytests, and asks those for its ranks.

Clones of one process have its hash seed, and so the same order in their sets. That would hide
code which relies on all ranks having the same, so the ranks of a group come from different ones.
"""

from __future__ import annotations

import marshal
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from _fastci.forkserver.pool import Launch, ask, source_of
from _fastci.runtime.expectations import expects

OF_A_RANK = ("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_ERROR_FILE")
OF_A_JOB = (
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "ROLE_NAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    *("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID"),
    *("TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHELASTIC_USE_AGENT_STORE"),
)
_SHARED = "FASTCI_SHARED_START"  # the descriptor on which such a pytest is asked
_INHERITED = {0: 0, 1: 1, 2: 2}
_PLAIN_OPTION = re.compile(r"(?!-)|--(nproc|nnodes|node|standalone|master|rdzv|local.addr|monitor)")


class _Program(NamedTuple):
    command: list[str]
    folder: str
    variables: dict[str, str]  # but for torchrun's


class _Start(NamedTuple):
    program: _Program
    process: subprocess.Popen[bytes]
    channel: socket.socket


_early: list[_Start] = []
_starts: list[_Start] = []
_job: dict[str, str] = {}  # common to all ranks of the launch in hand


def start_early() -> None:
    """Before torchrun has imported torch, where its arguments show how it will start the ranks."""
    own = sys.argv[1 : sys.argv.index("-m")] if "-m" in sys.argv else ["-"]
    given = re.search(r"--nproc.per.node[= ](\d+)", " ".join(own))
    if not given or int(given[1]) < 2 or not all(map(_PLAIN_OPTION.match, own)):
        return
    command = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *sys.argv[1 + len(own) :]]
    program = _program(command, os.getcwd(), {"OMP_NUM_THREADS": "1", **os.environ})
    count = _starts_for(int(given[1])) if expects("tests") else 1
    _early.extend(_start(program) for _ in range(count))


def fork_rank(launch: Launch) -> int | None:
    """None if the launcher must start this rank itself."""
    variables = launch.environment
    is_torchrun = "TORCHELASTIC_RUN_ID" in variables and launch.new_session
    is_plain = "FASTCI_STARTS" in variables and launch.descriptors == _INHERITED
    if not is_torchrun or _SHARED in variables or not is_plain:
        _dismiss(_early)
        return None
    rank, ranks = int(variables["LOCAL_RANK"]), int(variables["LOCAL_WORLD_SIZE"])
    program = _program(launch.command, launch.folder, variables)
    job = {name: variables[name] for name in OF_A_JOB if name in variables}
    if not rank:
        _begin(program, job, ranks)
    try:
        if _starts and (_starts[0].program, _job) == (program, job):
            own = {name: variables[name] for name in OF_A_RANK if name in variables}
            return ask(_starts[source_of(rank, len(_starts))].channel, marshal.dumps(own))
    except OSError:  # it has become a rank itself, or has ended
        pass
    finally:
        if rank == ranks - 1:
            _dismiss(_starts)
    return None


def _starts_for(ranks: int) -> int:
    """Imports alone need no second hash seed."""
    return 1 if expects("no-tests") else min(int(os.environ["FASTCI_STARTS"]), ranks)


def _begin(program: _Program, job: dict[str, str], ranks: int) -> None:
    count = _starts_for(ranks)
    _dismiss(_starts)
    while _early and _early[-1].program == program and len(_starts) < count:
        _starts.append(_early.pop())
    _dismiss(_early)
    if _starts or count < ranks:
        _starts.extend(_start(program) for _ in range(count - len(_starts)))
    _job.clear()
    _job.update(job)
    sources = [source_of(rank, count) for rank in range(ranks)]
    for number, each in enumerate(_starts):
        with suppress(OSError):
            each.channel.send(marshal.dumps((job, sources.count(number))))


def _dismiss(starts: list[_Start]) -> None:
    while starts:
        starts.pop().channel.close()


def _program(command: list[str], folder: str, variables: dict[str, str]) -> _Program:
    others = {name: value for name, value in variables.items() if name not in OF_A_JOB + OF_A_RANK}
    return _Program(command, folder, others)


def _start(program: _Program) -> _Start:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            program.command,
            cwd=program.folder,
            env={**program.variables, _SHARED: str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
        )
    return _Start(program, process, ours)
