"""Tells the processes of a reduced test of its knobs, and notes what those are passed as."""

from __future__ import annotations

import fcntl
import json
import os

from _fastci.runtime.real_os import content, is_locked, real

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any


class SharedWorkload:
    """A file that exists while a reduced test runs. No variable changes between tests."""

    def __init__(self, logs: str, session: str) -> None:
        self._path = f"{logs}/{session}.workload"
        self.module, self.sizes = json.loads(content(self._path) or '["", {}]')

    def share(self, module: str, workload: Mapping[str, Any]) -> None:
        self.module, self.sizes = module, workload
        descriptor = real.open(self._path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        real.write(descriptor, real.encode([module, workload]).encode())
        real.close(descriptor)
        real.rename(self._path + ".new", self._path)

    def withdraw(self) -> bool:
        """False if a worker with the reduced sizes lives on, and might serve the next test."""
        self.module, self.sizes = "", {}
        real.rename(self._path, self._path + ".old")
        return not is_locked(self._path + ".old")

    def apply_in_child(self, namespace: dict[str, Any]) -> None:
        if content(self._path):
            from _fastci.reduce.patch import KnobPatch

            self.hold()
            KnobPatch(namespace, self.sizes, {}).apply()

    def hold(self) -> None:
        real.flock(real.open(self._path, os.O_RDONLY), fcntl.LOCK_SH)

    def aliases(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        """As "knob name", for each argument or attribute of `self` that has a knob's value."""
        owner = arguments.get("self")
        has_attributes = type(owner).__dictoffset__ and not issubclass(type(owner), type)
        attributes = object.__getattribute__(owner, "__dict__") if has_attributes else {}
        for name, value in (*arguments.items(), *attributes.items()):
            if type(value) is int:
                yield from (f"{k} {name}" for k, sizes in self.sizes.items() if value == sizes[1])
