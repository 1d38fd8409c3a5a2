"""Notes how many real GPUs a test uses, so that others can later run on the rest."""

from __future__ import annotations

import atexit
import sys

from _fastci.runtime.import_hooks import after_import
from _fastci.runtime.real_os import real

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _fastci.trace.recorder import Recorder

_allocations: dict[int, int] = {}  # by device, when last asked


def start(recorder: Recorder) -> None:
    def on_first_use() -> None:
        if recorder.is_child:
            recorder.note("gpu", str(real.getpid()), 1)
            atexit.register(note_use, recorder)

    def watch(_torch: object) -> None:
        if when_ready := getattr(sys.modules.get("torch.cuda"), "_lazy_call", None):
            when_ready(on_first_use)

    after_import("torch", watch)


def note_use(recorder: Recorder) -> None:
    """Of the devices on which this process has allocated since it was last asked."""
    torch: Any = sys.modules.get("torch")
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False) is not True:
        return
    for device in range(torch._C._cuda_getDeviceCount()):
        count = torch._C._cuda_memoryStats(device)["allocation"]["all"]["allocated"]
        if count != _allocations.get(device, 0):
            _allocations[device] = count
            recorder.note("gpu", str(real.getpid()), device + 1)
