"""Ends what a run started, however the run itself ends."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5
# `read` fails if the pipe closes without a line, which only the death of FastCI does.
_WATCH = f"""
read -r _ && exit
target=$1; shift
if kill -TERM "$target"; then
  for _ in $(seq {_GRACE_SECONDS}); do kill -0 "$target" && sleep 1; done
  kill -KILL "$target"
fi
rm -rf -- "$@"
"""


class _Process(NamedTuple):
    id: int
    parent: int
    group: int
    is_zombie: bool


@contextmanager
def watchdog(target: int | None, folders: Iterable[Path]) -> Iterator[None]:
    """In case FastCI is killed. `target` is a process, or minus a group."""
    command = ["/bin/sh", "-c", _WATCH, "fastci-watchdog", str(target or ""), *map(str, folders)]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    try:
        yield
    finally:
        process.communicate(b"\n")


def stop_tree(process: subprocess.Popen[bytes]) -> None:
    """One in FastCI's own group. A launcher stops its ranks, but a shell passes no signal on."""
    below = [process.pid]
    for each in below:
        below += children_of(each)
    process.terminate()
    process.wait()
    for each in below[1:]:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(each, signal.SIGTERM)


def children_of(parent: int) -> list[int]:
    return [each.id for each in _processes() if each.parent == parent]


def _is_all_zombies(group: int) -> bool:
    """A container's first process may never reap the orphans among them."""
    return {each.is_zombie for each in _processes() if each.group == group} == {True}


def _processes() -> Iterator[_Process]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            state, parent, group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield _Process(int(folder.name), int(parent), int(group), state == b"Z")


def stop_group(process: subprocess.Popen[bytes]) -> None:
    stop_groups([process.pid], process.poll() is not None, process.poll)
    process.wait()


def stop_groups(groups: Collection[int], has_ended: bool, reap: Callable[[], object]) -> None:
    """Asks first, so that a launcher can stop ranks that it put in groups of their own."""
    deadline = time.monotonic() + (0 if has_ended else _GRACE_SECONDS)
    left = [group for group in groups if _signal(group, signal.SIGTERM)]
    while time.monotonic() < deadline and not all(map(_is_all_zombies, left)):
        time.sleep(_POLL_SECONDS)
        reap()
        left = [group for group in left if _signal(group, 0)]
    for group in left:
        _signal(group, signal.SIGKILL)


def _signal(group: int, number: int) -> bool:
    with suppress(ProcessLookupError):
        os.killpg(group, number)
        return True
    return False


def stop_strays(logs: Path) -> None:
    """Ranks whose launcher was killed."""
    for log in filter(is_alive, (*logs.glob("*.jsonl"), *logs.glob("*/*.jsonl"))):
        with suppress(ProcessLookupError):
            os.kill(process_of(log), signal.SIGKILL)


def process_of(log: Path) -> int:
    return int(log.name.partition("-")[0])


def is_alive(log: Path) -> bool:
    """A process keeps its log locked."""
    import fcntl  # Windows has none, and can still use the commands that run no test

    with log.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
