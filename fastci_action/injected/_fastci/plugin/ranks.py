"""Tests whose ranks are each a pytest, started by a launcher or by the test itself."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from _fastci.plugin import channel
from _fastci.runtime.real_os import real

_SILENT_SECONDS = 30  # for a rank that may be waiting for this process to exit
_SILENT = "A rank that ran pytest's command line again died or hung before it gave a result"
_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "WORLD_SIZE",
)


def launched_together() -> int:
    """How many ranks the launcher has started, and 0 if there is none."""
    size = int(next(filter(None, map(os.environ.get, _SIZES)), 1))
    return size if "FASTCI_LAUNCHER" in os.environ else 0


def barrier(ranks: int, error: BaseException | None, is_over: bool) -> bool:
    """Keeps a launcher's ranks in the same test, or one's failure would be the next test's too.

    All are told the same: to go on, unless they differ and must start anew.
    """
    state = "stopped" if not _pause(error) or is_over else "failed" if error else "passed"
    return bool(channel.ask("AtBarrier", ranks=ranks, state=state))


def current_test(log: str) -> str:
    """Of the pytest that started this one again as a rank, as Lightning does."""
    with open(log, "rb") as file:
        starts = [line for line in file if line.startswith(b'{"type": "Started"')]
    return str(json.loads(starts[-1])["id"]) if starts else ""


def report_to_leader(leader: int, verdict: dict[str, object], error: BaseException | None) -> None:
    _pause(error)
    channel.send(leader, verdict)


def verdicts_of_subprocesses(listener: int, error: BaseException | None) -> list[dict[str, Any]]:
    """Of the ranks that the test has started in that way."""
    ranks, verdicts = channel.accept_waiting(listener), []
    if ranks:
        _pause(error)
    deadline = real.monotonic() + _SILENT_SECONDS
    for rank in ranks:
        verdict = channel.receive(rank, max(deadline - real.monotonic(), 0.01))
        verdicts.append(verdict or {"outcome": "failed", "message": _SILENT})
        real.close(rank)
    return verdicts


def _pause(error: BaseException | None) -> bool:
    """Lets the simulated cluster judge the ranks that wait for this one."""
    devices = sys.modules.get("_fastci_devices")
    return not devices or bool(devices.pause(error))
