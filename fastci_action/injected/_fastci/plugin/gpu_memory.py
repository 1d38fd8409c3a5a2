"""Tells all of a test's processes when the next begins, and reads their peak of GPU memory.

The file is the `Meter` of the simulated devices' `csrc/use.h`.
"""

from __future__ import annotations

import mmap
import os
import sys

from _fastci.runtime import child_env
from _fastci.runtime.real_os import real


class PeakCounter:
    def __init__(self, path: str) -> None:
        descriptor = real.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        real.write(descriptor, bytes(32))
        self._numbers = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        real.close(descriptor)
        child_env.export("FASTCI_METER", path)
        if devices := sys.modules.get("_fastci_devices.cuda.runtime"):  # used by a conftest
            devices.map_meter()

    def start_test(self, seed: int) -> None:
        """With no seed, the test gets a new one."""
        self._numbers[2] = seed or hash(real.monotonic()) % (1 << 40) + 1
        self._numbers[3] = os.getpid()
        self._numbers[0] += 1
        self._numbers[1] = 0

    @property
    def seed(self) -> int:
        return self._numbers[2]

    @property
    def peak_bytes(self) -> int:
        return self._numbers[1]
