"""Runs the tests' step so that it leaves nothing to later steps, and can save when cancelled."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastci_action.action import linux

_CANCELLING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SETTING_LATER_STEPS = "GITHUB_ENV", "GITHUB_PATH"
_SECONDS_TO_SAVE = 180  # of the five minutes that GitHub leaves a cancelled job
_POLL_SECONDS = 0.1


def supervise(job: Callable[[], int], lock: Path) -> int:
    """Runs it in a process of its own, which outlives the ten seconds of a cancelled step."""
    files = (Path(os.environ[name]) for name in _SETTING_LATER_STEPS if name in os.environ)
    contents = {file: file.read_bytes() for file in files if file.is_file()}
    linux.adopt_orphans()
    if not (worker := os.fork()):
        sys.exit(_work(job, lock))
    for number in _CANCELLING:
        signal.signal(number, lambda *_: _interrupt(worker))
    while (ended := os.wait())[0] != worker:
        pass
    linux.kill_descendants()
    for file, content in contents.items():  # tests are not told of these, but can find them
        file.unlink(missing_ok=True)
        file.write_bytes(content)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def stop(lock: Path) -> None:
    """Waits for a cancelled job to save. In a container, no signal of the runner's reaches it."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    with suppress(FileNotFoundError), lock.open("r+") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                if worker := file.read():
                    _interrupt(int(worker))
                time.sleep(_POLL_SECONDS)
            else:
                return


def _work(job: Callable[[], int], lock: Path) -> int:
    os.setsid()
    signal.signal(signal.SIGINT, _interrupt_once)
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        print(os.getpid(), file=file, flush=True)
        return job()


def _interrupt(worker: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGINT)


def _interrupt_once(*_: object) -> None:
    """The runner's second signal would arrive while the evidence is being saved."""
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt
