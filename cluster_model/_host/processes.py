"""What Linux says of the processes that talk to the hub."""

import signal
from collections.abc import Collection
from pathlib import Path

_PARENT, _FLAGS, _PENDING_SIGNALS = 1, 6, 28  # of /proc/PID/stat, counted from after the name
_EXITING = 0x4 | 0x400  # PF_EXITING, PF_SIGNALED


def is_dying(pid: int) -> bool:
    """Or dead. Any fatal signal shows as SIGKILL from the moment that it is sent."""
    fields = _status(pid)
    kill = 1 << signal.SIGKILL - 1
    return not fields or bool(
        int(fields[_FLAGS]) & _EXITING or int(fields[_PENDING_SIGNALS]) & kill
    )


def descends_from(pid: int, ancestors: Collection[int]) -> bool:
    """Or is one of them."""
    while pid not in ancestors and (fields := _status(pid)):
        pid = int(fields[_PARENT])
    return pid in ancestors


def _status(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
