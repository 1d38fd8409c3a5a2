"""Namespaces and temporary folders, each with the snapshot that it is compared with."""

from __future__ import annotations

import gc
import os
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from zlib import crc32

from _fastci.runtime.real_os import content, real
from _fastci.state import process_state
from _fastci.state.parts import Node, address, addresses_of, label_of
from _fastci.state.plain import PlainPart
from _fastci.state.snapshots import Observer
from _fastci.state.versions import Versions

Root = tuple[str, str, dict[Any, Any]]  # a path, the start of its names, and a namespace

# Of pytest's assertions, of abstract classes and of unittest.
_BOOKKEEPING = ("@", "_abc_", "tearDown_exceptions", "_class_cleanups", "_classSetupFailed")
_TEMPORARY = f"{os.environ.get('TMPDIR', '/tmp').rstrip('/')}/"
_MOST_FILES, _MOST_BYTES = 200, 1 << 20


class Watched:
    """A path into the temporary folder stands for its files: one test saves, and the next loads."""

    def __init__(
        self, roots: list[Root], observer: Observer, project: str, apart: Container[int] = ()
    ) -> None:
        """`apart` are the addresses of caches whose entries are watched elsewhere."""
        self.roots, self._observer, self._project, self._apart = roots, observer, project, apart
        self._paths: list[str] = []
        self._part_anew()
        self._look()

    def changes(self) -> Iterator[tuple[Root, Node, Node]]:
        if (others := self._plain.others()) is None:
            self._part_anew()
        elif self._sign(others) == self._signature:
            return
        del others
        before = self._snapshots
        self._look()
        yield from zip(self.roots, before, self._snapshots, strict=True)

    def _part_anew(self) -> None:
        namespaces = [namespace for _, _, namespace in self.roots]
        values = (value for each in self._states() for value in each.values())
        self._plain = PlainPart(namespaces, values, self._observer, self._is_temporary)
        self._of_plain: dict[int, Node] = {}
        self._observer.snapshot(Node(enumerate(self._plain.values)), self._of_plain)

    def _states(self) -> Iterator[Node]:
        names = (list(namespace.items()) for _, _, namespace in self.roots)
        return (Node((k, self._own(v)) for k, v in each if _is_state(k)) for each in names)

    def _own(self, value: Any) -> Any:
        return label_of(value.__wrapped__) if address(value) in self._apart else value

    def _sign(self, others: list[Any]) -> object:
        files = [each for path in self._paths for each in _files_at(path)]
        return self._observer.signature(others), files

    def _look(self) -> None:
        seen = dict(self._of_plain)
        self._snapshots = [self._observer.snapshot(each, seen) for each in self._states()]
        self._paths.clear()
        for node in (*self._snapshots, *islice(seen.values(), len(self._of_plain), None)):
            for key, path in [item for item in node.items() if self._is_temporary(item[1])]:
                self._paths.append(path)
                files = (file for file, _, _ in _files_at(path))
                node[key] = Node(
                    (f[len(path) :], crc32(content(f, _MOST_BYTES) or b"")) for f in files
                )
        # Afterwards, since a look can make a `__dict__`.
        self._signature = self._sign(self._plain.others() or [])

    def _is_temporary(self, value: object) -> bool:
        if type(value) is not str or not value.startswith(_TEMPORARY) or "\0" in value:
            return False
        # The repository may be there too.
        return not (value.startswith(self._project) or self._project.startswith(value))


class Libraries:
    """Only their own slots, since what they hold is their affair."""

    def __init__(self, own_modules: set[str]) -> None:
        self._own_modules, self._roots = own_modules, list[Root]()
        self._signatures, self._snapshots = list[bytes](), list[Node]()
        self._all, self._versions = Versions(), list[Versions]()

    def changes(self) -> Iterator[tuple[Root, Node, Node]]:
        for place, root in enumerate(self._roots) if self._all.may_have_changed() else ():
            if not self._versions[place].may_have_changed():
                continue
            if (now := _addresses_in(root[2])) != self._signatures[place]:
                before, self._signatures[place] = self._snapshots[place], now
                self._snapshots[place] = process_state.patches_in(root[2], self._own_modules)
                yield root, before, self._snapshots[place]

    def add(self, root: Root) -> None:
        self._roots.append(root)
        self._all.add(root[2])
        self._versions.append(Versions([root[2]]))
        self._signatures.append(_addresses_in(root[2]))
        self._snapshots.append(process_state.patches_in(root[2], self._own_modules))


def _addresses_in(namespace: dict[Any, Any]) -> bytes:
    return addresses_of(gc.get_referents(namespace))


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
