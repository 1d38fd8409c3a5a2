"""Makes a job on NCCL leave dumps."""

import os
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = "rank_"
_ENTRIES = "2000"
_POLL_SECONDS = 0.2


def dump_environment(folder: Path) -> dict[str, str]:
    """Variables under which each rank dumps into `folder` on a time-out or `request_dumps`.

    Makes the folder, since torch fails to start without it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    prefix = str(folder.resolve() / _PREFIX)
    return {
        # torch has renamed two of these, and parts of it read only the old name.
        "TORCH_FR_BUFFER_SIZE": _ENTRIES,
        "TORCH_NCCL_TRACE_BUFFER_SIZE": _ENTRIES,
        "TORCH_FR_DUMP_TEMP_FILE": prefix,
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": prefix,
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": prefix,
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",  # without it, the pipe is read every 8 minutes
    }


def request_dumps(folder: Path, seconds: float = 30) -> int:
    """Asks each live rank for a new dump, waits up to `seconds`, and returns how many came."""
    asked = []
    for pipe in folder.glob(f"{_PREFIX}*.pipe"):
        with suppress(OSError):  # it has no reader once its rank has ended
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            with open(descriptor, "wb", buffering=0) as stream:
                asked.append((dump := pipe.with_suffix(""), _stamp(dump)))
                stream.write(b"\n")
    deadline, last = time.monotonic() + seconds, None
    while True:
        new = [stamp for dump, old in asked if (stamp := _stamp(dump)) != old and stamp[0]]
        written = len(new) == len(asked) and new == last  # none is still growing
        if written or time.monotonic() >= deadline:
            return len(new)
        last = new
        time.sleep(_POLL_SECONDS)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat() if path.exists() else None
    return (status.st_size, status.st_mtime_ns) if status else (0, 0)
