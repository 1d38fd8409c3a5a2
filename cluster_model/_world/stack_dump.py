"""Ends ranks that are stuck outside communication, and reads the stacks that they leave."""

import os
import re
import runpy
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cluster_model._host.platform import DEVICES_PATH
from cluster_model._protocol import Join

_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.01
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def kill_and_read(
    joins: Iterable[Join], root: Path
) -> dict[int, tuple[str | None, tuple[str, ...]]]:
    """Each rank's location and stack. They are ended together, before a launcher can react."""
    joins = list(joins)
    for join in joins:
        with suppress(OSError):
            os.kill(join.pid, join.stack_dump.signal)
    return {join.rank: _read(join, root) for join in joins}


def _read(join: Join, root: Path) -> tuple[str | None, tuple[str, ...]]:
    for _ in range(int(_TIMEOUT_SECONDS / _POLL_SECONDS)):
        if not _is_alive(join.pid):
            break
        time.sleep(_POLL_SECONDS)
    dump = join.stack_dump
    main_thread = Path(dump.file).read_text(errors="replace").split("\n\n")[-1]
    frames = [(file, int(line), function) for file, line, function in _FRAME.findall(main_thread)]
    stacks = runpy.run_path(str(DEVICES_PATH / "_fastci_devices/hub/stacks.py"))
    sources = stacks["Sources"](str(root), dump.foreign)
    places = (f"{path}:{line}" for file, line, _ in frames if (path := sources.project_path(file)))
    return next(places, None), tuple(sources.stack(frames))


def _is_alive(pid: int) -> bool:
    """A process that has died has no program, even before its parent has noticed."""
    return os.path.exists(f"/proc/{pid}/exe")
