"""What the parts of the plugin share in one pytest process."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from _fastci import forkserver
from _fastci.plugin import channel
from _fastci.plugin.gpu_memory import PeakCounter
from _fastci.plugin.reduction import Reducer
from _fastci.plugin.sparing import Sparing
from _fastci.runtime.expectations import expects
from _fastci.runtime.real_os import real
from _fastci.state.leftovers import Watcher
from _fastci.trace.recorder import current as recorder

# Only a test this slow is worth reducing, and only such a fixture worth setting up once.
HEAVY_SECONDS = 0.5
_prepared: list[Watcher] = []


class Context:
    def __init__(self) -> None:
        self.logs, self.tracing = os.environ["FASTCI_LOGS"], os.environ["FASTCI_TRACING"]
        self.launch = launch()
        self.request: dict[str, Any] = {}  # a `Request` of execute/batch.py, after collection
        self.reducer = Reducer(recorder)
        self.sparing = Sparing(None, needs_every_line=True)
        self.watcher: Watcher | None = None
        self.gpu_memory: PeakCounter | None = None
        self.subprocess_ranks = -1  # the socket at which they report

    def watch(self) -> Watcher:
        if not self.watcher:
            self.watcher = _prepared.pop() if _prepared else Watcher(recorder)
            self.watcher.begin()
        return self.watcher

    def lead(self) -> None:
        """Opens what belongs to a process that runs tests, rather than to one below it."""
        stem = f"{self.logs}/{recorder.session}"
        if "FASTCI_HUB" in os.environ:
            self.gpu_memory = PeakCounter(f"{stem}.meter")
        self.subprocess_ranks = channel.listen(f"{stem}.ranks")
        forkserver.own_descriptors.add(self.subprocess_ranks)
        stack = real.open(f"{stem}.stack", os.O_WRONLY | os.O_CREAT, 0o600)
        # FastCI asks once a test's time is up: for its stack, and for the lines that it has run.
        faulthandler.unregister(signal.SIGPROF)
        with suppress(ValueError):  # some versions of xdist run tests in another thread
            signal.signal(signal.SIGPROF, lambda *_: recorder.work_for(recorder.actor))
        faulthandler.register(
            signal.SIGPROF, stack, chain=callable(signal.getsignal(signal.SIGPROF))
        )


def prepare_watcher() -> None:
    """Once for all the ranks of a shared start, if FastCI knows by now that they will need one."""
    if expects("tests"):
        _prepared.append(Watcher(recorder))


def launch() -> dict[str, Any]:
    """What FastCI has decided before pytest started."""
    return dict(json.loads(Path(os.environ["FASTCI_LOGS"], "launch.json").read_bytes()))


def log(kind: str, **details: object) -> None:
    recorder.log.write({"type": kind, **details})


def path_of(node: Any) -> str:
    return recorder.paths.relative(str(node.path)) or ""
