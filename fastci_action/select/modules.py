"""Follows a dotted name through imports to the statement that defines it."""

import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from posixpath import dirname, join
from typing import NamedTuple

from fastci_action.source.outline import Outline, Place, Statement

Dotted = tuple[str, ...]
_LONGEST_CHAIN_OF_IMPORTS = 12


class Definition(NamedTuple):
    path: str
    place: Place
    rest: Dotted  # the attributes that the name goes on to


def parts_of(path: str) -> Dotted:
    """A module's name as if the repository's root were the only folder on `sys.path`."""
    return tuple(path.removesuffix(".py").removesuffix("/__init__").split("/"))


def absolute(importer: str, name: str) -> Dotted:
    relative = name.lstrip(".")
    if relative == name:
        return tuple(name.split("."))
    folders = importer.split("/")[: -(len(name) - len(relative))]
    return (*folders, *relative.split("."))


def _only_for_types(parent: Statement, place: Place) -> bool:
    is_guard = parent.is_choice and parent.reads in (("TYPE_CHECKING",), ("typing.TYPE_CHECKING",))
    return is_guard and place.statement in parent.blocks[0]


class Modules:
    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self.outlines = outlines

    def names_of(self, path: str) -> Iterator[Dotted]:
        """Every name that a file could be imported by, since any folder may be on `sys.path`."""
        parts = parts_of(path)
        for start, first in enumerate(parts):
            if first not in sys.stdlib_module_names or not self._is_package(parts[:start]):
                yield parts[start:]

    def names_in_use(self, path: str, roots: Container[str]) -> Iterator[Dotted]:
        """As `names_of`, but a package's folder is on `sys.path` only if it is among `roots`."""
        for name in self.names_of(path):
            folder = parts_of(path)[: -len(name)]
            if not self._is_package(folder) or "/".join(folder) in roots:
                yield name

    def files_named(self, importer: str, name: Dotted) -> list[str]:
        """Stricter than `names_of`: `import torch` is not taken for utils/torch.py."""

        def is_reachable(path: str) -> bool:
            folder = parts_of(path)[: -len(name)]
            return not self._is_package(folder) or "/".join(folder) == dirname(importer)

        return [path for path in self._by_name.get(name, ()) if is_reachable(path)]

    def definitions(self, path: str, name: Dotted, depth: int = 0) -> list[Definition]:
        """Empty for a built-in name or one of another package."""
        found = []
        for place in self.outlines[path].bindings.get(name[0], ()):
            if place.statement.kind != "import":
                found.append(Definition(path, place, name[1:]))
            elif depth < _LONGEST_CHAIN_OF_IMPORTS:
                target = absolute(path, place.statement.target) + name[1:]
                found += self._imported(path, target, depth + 1)
        if not found and depth < _LONGEST_CHAIN_OF_IMPORTS:
            for place in self.outlines[path].bindings.get("*", ()):
                found += self._imported(
                    path, absolute(path, place.statement.target)[:-1] + name, depth + 1
                )
        return found

    def _imported(self, importer: str, name: Dotted, depth: int) -> list[Definition]:
        for length in range(len(name) - 1, 0, -1):
            files = self.files_named(importer, name[:length])
            if found := [d for path in files for d in self.definitions(path, name[length:], depth)]:
                return found
        return []

    def loaded_by(self, importer: str, loads: str) -> list[str]:
        name = absolute(importer, loads)
        return self.files_named(importer, name) or self.files_named(importer, name[:-1])

    def imports_of(self, path: str) -> list[str]:
        """The project's files that importing it loads directly, in order, with their packages."""
        top_level = self.outlines[path].top_level if path in self.outlines else ()
        places = (each for place in top_level for each in place.walk(enter_functions=False))
        found: list[str] = []
        for place in (each for each in places if each.statement.loads):
            is_for_types = any(_only_for_types(each, place) for each in place.parents)
            for file in () if is_for_types else self.loaded_by(path, place.statement.loads):
                folders = (join(*parts_of(file)[:n], "") for n in range(1, len(parts_of(file))))
                # Its own packages are being imported already.
                found += (f"{each}__init__.py" for each in folders if not path.startswith(each))
                found.append(file)
        return [file for file in dict.fromkeys(found) if file in self.outlines]

    @cached_property
    def _by_name(self) -> dict[Dotted, list[str]]:
        table = defaultdict(list)
        for path in self.outlines:
            for name in self.names_of(path):
                table[name].append(path)
        return table

    def _is_package(self, folder: Dotted) -> bool:
        return bool(folder) and join(*folder, "__init__.py") in self.outlines
