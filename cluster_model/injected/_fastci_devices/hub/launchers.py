"""What torchrun and `torch.multiprocessing.spawn` know about their workers."""

from __future__ import annotations

import functools
import multiprocessing
import signal
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException

from _fastci_devices import settings, torch_private
from _fastci_devices.hub import connection


def worker() -> tuple[str, int] | None:
    """A name for the launch that started this process, and this process's index in it."""
    if multiprocessing.parent_process():
        return torch_private.spawn_worker()
    restarts, rank = (settings.variables.get(n) for n in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
    if restarts and rank and rank.isdecimal():
        # One process may run torchrun many times. Each run has a folder, with one for each rank.
        logs = settings.variables.get("TORCHELASTIC_ERROR_FILE", "").rsplit("/", 2)[0]
        return f"torchrun/{settings.parent}/{restarts}/{logs}", int(rank)
    return None


def report_deaths_in_spawn() -> None:
    """A killed worker says nothing. Only its launcher can tell it from those it then stops."""
    exited: Any = ProcessExitedException
    construct = exited.__init__

    @functools.wraps(construct)
    def construct_and_report(error: Any, *arguments: object, **options: object) -> None:
        construct(error, *arguments, **options)
        pid = getattr(error, "error_pid", None) or error.pid  # the second, in older releases
        _report_death(pid, error.exit_code)

    exited.__init__ = construct_and_report


def report_deaths_in_torchrun(error: BaseException | None) -> None:
    failures = getattr(error, "failures", None)
    if type(error).__name__ == "ChildFailedError" and isinstance(failures, dict):
        for failure in failures.values():
            _report_death(failure.pid, failure.exitcode)


def _report_death(pid: int, status: int) -> None:
    if status == -signal.SIGTERM:  # how launchers stop the others
        return
    cause = f"exited with status {status}"
    if status < 0:
        cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    connection.tell_once("death", pid=pid, failure={"description": cause})
