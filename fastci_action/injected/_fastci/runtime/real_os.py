"""The system's functions as they were at start-up, out of reach of a test's mocks.

They are kept in an object because pyfakefs also replaces what modules have imported by name.
"""

import fcntl
import json
import os
import time
from types import SimpleNamespace

_NAMES = ("close", "getcwd", "getpid", "listdir", "mkdir", "open", "read", "readlink", "rename")
real = SimpleNamespace(
    **{name: getattr(os, name) for name in (*_NAMES, "stat", "urandom", "write")},
    fcntl=fcntl.fcntl,
    monotonic=time.monotonic,
    sleep=time.sleep,
    flock=fcntl.flock,
    encode=json.JSONEncoder().encode,
)
_HIGH_DESCRIPTOR = 200
_MOST_LINKS = 40  # as the kernel's


def resolved(path: str, links: int = _MOST_LINKS, within: str = "") -> str:
    """`os.path.realpath` of an absolute path, or of one `within` a folder that is resolved."""
    result = within
    for part in path.split("/"):
        if part == "..":
            result = result.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = real.readlink(f"{result}/{part}")
            except OSError:
                target = ""
            if target and links:
                result = resolved(target if target[0] == "/" else f"{result}/{target}", links - 1)
            else:
                result = f"{result}/{part}"
    return result


def content(path: str, most: int = 1 << 26) -> bytes | None:
    """None unless it is a plain file."""
    try:
        if real.stat(path).st_mode & 0o170000 != 0o100000:
            return None
        descriptor = real.open(path, os.O_RDONLY)
    except (OSError, ValueError):
        return None
    try:
        return bytes(real.read(descriptor, most))
    finally:
        real.close(descriptor)


def is_locked(path: str) -> bool:
    descriptor = real.open(path, os.O_RDONLY)
    try:
        real.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        real.close(descriptor)
    return False


def out_of_the_way(descriptor: int) -> int:
    """A copy of it. A test that closes descriptors and opens others must not get ours."""
    return int(real.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR))
