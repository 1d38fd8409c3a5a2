"""Namespaces and temporary folders, each with the snapshot that it is compared with."""

from __future__ import annotations

import gc
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from zlib import crc32

from _fastci.runtime.real_os import content, real
from _fastci.state import process_state
from _fastci.state.snapshots import Node, Observer, address

Root = tuple[str, str, dict[Any, Any]]  # a path, the start of its names, and a namespace

# Of pytest's assertions, of abstract classes and of unittest.
_BOOKKEEPING = ("@", "_abc_", "tearDown_exceptions", "_class_cleanups", "_classSetupFailed")
_TEMPORARY = f"{os.environ.get('TMPDIR', '/tmp').rstrip('/')}/"
_MOST_FILES, _MOST_BYTES = 200, 1 << 20


class Watched:
    """A path into the temporary folder stands for its files: one test saves, and the next loads."""

    def __init__(self, roots: list[Root], observer: Observer, project: str) -> None:
        self.roots, self._observer, self._project = roots, observer, project
        self._paths: list[str] = []
        self._snapshots = self._look()

    def changes(self) -> Iterator[tuple[Root, Node, Node]]:
        if self._sign() != self._signature:
            before, self._snapshots = self._snapshots, self._look()
            yield from zip(self.roots, before, self._snapshots, strict=True)

    def _look(self) -> list[Node]:
        snapshots = self._snap()
        self._signature = self._sign()  # afterwards, since a look can make a `__dict__`
        return snapshots

    def _sign(self) -> object:
        files = [each for path in self._paths for each in _files_at(path)]
        return self._observer.signature([namespace for _, _, namespace in self.roots]), files

    def _snap(self) -> list[Node]:
        seen: dict[int, Node] = {}
        names = (list(namespace.items()) for _, _, namespace in self.roots)
        own = (Node(item for item in each if _is_state(item[0])) for each in names)
        snapshots = [self._observer.snapshot(each, seen) for each in own]
        self._paths.clear()
        for node in (*snapshots, *seen.values()):
            for key, path in [item for item in node.items() if self._is_temporary(item[1])]:
                self._paths.append(path)
                files = (file for file, _, _ in _files_at(path))
                node[key] = Node(
                    (f[len(path) :], crc32(content(f, _MOST_BYTES) or b"")) for f in files
                )
        return snapshots

    def _is_temporary(self, value: object) -> bool:
        if type(value) is not str or not value.startswith(_TEMPORARY) or "\0" in value:
            return False
        # The repository may be there too.
        return not (value.startswith(self._project) or self._project.startswith(value))


class Libraries(Watched):
    def __init__(self, roots: list[Root], observer: Observer, own_modules: set[str]) -> None:
        self._own_modules = own_modules
        super().__init__(roots, observer, project="")

    def _sign(self) -> object:
        return hash(tuple(map(address, gc.get_referents(*(each[2] for each in self.roots)))))

    def _snap(self) -> list[Node]:
        return [process_state.patches_in(each[2], self._own_modules) for each in self.roots]


def _is_state(name: object) -> bool:
    return type(name) is str and not name.endswith("__") and not name.startswith(_BOOKKEEPING)


def _files_at(path: str) -> list[tuple[str, int, int]]:
    """Each with its size and time, of a file or below a folder."""
    found, waiting = [], [path]
    for each in waiting:
        with suppress(OSError):
            facts = real.stat(each)
            if not stat.S_ISDIR(facts.st_mode):
                found.append((each, facts.st_size, facts.st_mtime_ns))
            elif len(waiting) < _MOST_FILES:
                waiting += (f"{each}/{name}" for name in sorted(real.listdir(each))[:_MOST_FILES])
    return found
