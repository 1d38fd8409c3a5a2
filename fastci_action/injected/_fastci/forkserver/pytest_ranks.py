"""torchrun's end of a shared start: it starts a few pytests, and asks those for its ranks.

Clones of one process have its hash seed, and so the same order in their sets. That would hide
code which relies on all ranks having the same, so the ranks of a group come from different ones.
"""

from __future__ import annotations

import marshal
import socket
import subprocess
from typing import NamedTuple

from _fastci.forkserver.pool import Launch, ask, source_of

OF_A_RANK = ("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_ERROR_FILE")
_SHARED = "FASTCI_SHARED_START"  # the descriptor on which such a pytest is asked
_INHERITED = {0: 0, 1: 1, 2: 2}


class _Start(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket


_starts: list[_Start] = []
_common: list[object] = []  # to all ranks of the launch in hand


def fork_rank(launch: Launch) -> int | None:
    """None if the launcher must start this rank itself."""
    variables = launch.environment
    count, ranks = (int(variables.get(n, 0)) for n in ("FASTCI_STARTS", "LOCAL_WORLD_SIZE"))
    is_torchrun = "TORCHELASTIC_RUN_ID" in variables and launch.new_session
    if not is_torchrun or _SHARED in variables or launch.descriptors != _INHERITED:
        return None
    if not 0 < count < ranks:
        return None
    rank = int(variables["LOCAL_RANK"])
    shared = {name: value for name, value in variables.items() if name not in OF_A_RANK}
    if not rank:
        _common[:] = launch.command, launch.folder, shared
        _starts[:] = [_start(launch, shared) for _ in range(count)]
    try:
        if _common == [launch.command, launch.folder, shared]:
            own = {name: variables[name] for name in OF_A_RANK if name in variables}
            return ask(_starts[source_of(rank, count)].channel, marshal.dumps(own))
    except OSError:  # it has become a rank itself, or has ended
        pass
    finally:
        for each in _starts if rank == ranks - 1 else ():
            each.channel.close()
    return None


def _start(launch: Launch, variables: dict[str, str]) -> _Start:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            launch.command,
            cwd=launch.folder,
            env={**variables, _SHARED: str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
        )
    return _Start(process, ours)
