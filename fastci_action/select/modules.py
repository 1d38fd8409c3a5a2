"""Follows a dotted name through imports to the statement that defines it."""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache, cached_property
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


def _packages_of(path: str) -> list[str]:
    parts = parts_of(path)
    return [join(*parts[:length], "__init__.py") for length in range(1, len(parts))]


class Modules:
    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self.outlines = outlines
        self.imports_of, self.libraries_of = cache(self._imports_of), cache(self._libraries_of)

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

    def loaded_with(self, paths: Iterable[str]) -> set[str]:
        """The project's files that importing these loads, themselves and their packages too."""
        waiting = list(paths)
        waiting += (package for path in tuple(waiting) for package in _packages_of(path))
        found: set[str] = set()
        while waiting:
            if (path := waiting.pop()) not in found and path in self.outlines:
                found.add(path)
                waiting += self.imports_of(path)
        return found

    def has_one_way_in(self, path: str) -> bool:
        """Its outermost package always loads it, and nothing of the project's outside itself."""
        packages = [each for each in (*_packages_of(path), path) if each in self.outlines]
        if not packages or not packages[0].endswith("/__init__.py"):
            return False
        certain = packages[:1]
        for file in certain:
            loads = (each.loads for each in self.outlines[file].body if each.loads)
            loaded = [found for each in loads for found in self.loaded_by(file, each)]
            loaded += (package for each in tuple(loaded) for package in _packages_of(each))
            certain += {each for each in loaded if each in self.outlines}.difference(certain)
        folder = packages[0].removesuffix("__init__.py")
        return path in certain and all(e.startswith(folder) for e in self.loaded_with(packages[:1]))

    def _libraries_of(self, path: str) -> list[Statement]:
        """Its imports, at the top level, of anything but the project."""
        imports = (each for each in self._import_statements(path) if each.loads[0] != ".")
        return [each for each in imports if not self.loaded_by(path, each.loads)]

    def _import_statements(self, path: str) -> Iterator[Statement]:
        places = self.outlines[path].top_level if path in self.outlines else ()
        return (p.statement for p in places if p.statement.loads and not p.is_only_for_types)

    def _imports_of(self, path: str) -> list[str]:
        """The project's files that importing it loads directly, in order, with their packages."""
        found: list[str] = []
        for statement in self._import_statements(path):
            for file in self.loaded_by(path, statement.loads):
                # Its own packages are being imported already.
                found += (p for p in _packages_of(file) if not path.startswith(f"{dirname(p)}/"))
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
