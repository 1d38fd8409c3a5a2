"""Finds the suite's statements that can see a module's name or an object's attribute."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import cached_property
from itertools import pairwise
from posixpath import dirname

from fastci_action.select.modules import Dotted, Modules, absolute, parts_of
from fastci_action.select.reflection import passes_to_library
from fastci_action.source.outline import Place, Statement

Found = tuple[str, Place]
_REFLECT = ("*", "__dict__", "attrgetter", "dir", "getmembers", "methodcaller", "vars")
_PATCHES = ("patch", "setattr", "delattr")
_LOAD_BY_PATH = ("spec_from_file_location", "SourceFileLoader")
_FETCH = "importlib.import_module"
_FIND_OTHERWISE = ("modules", "__import__", "importorskip", "find_spec", *_LOAD_BY_PATH)


class Readers:
    def __init__(
        self,
        modules: Modules,
        was_inspected: Callable[[str, Statement], bool],
        was_fetched: Callable[[str, str], bool],
        roots: Container[str],
        used: Container[str],
    ) -> None:
        """`roots` are the folders on `sys.path` in which modules were seen to be found.

        No recorded test can notice anything through a file that is not among the `used`.
        """
        self._modules, self._was_inspected, self._roots = modules, was_inspected, roots
        self._was_fetched = was_fetched
        self._by_hint: dict[tuple[str, str], list[tuple[Dotted, Place]]] = defaultdict(list)
        self._by_root: dict[tuple[str, str], list[tuple[Dotted, Place]]] = defaultdict(list)
        self._by_attribute: dict[str, list[Found]] = defaultdict(list)
        self._imports: dict[Dotted, list[Found]] = defaultdict(list)
        self._strings: dict[Dotted, list[Found]] = defaultdict(list)
        self._by_string: dict[str, list[Found]] = defaultdict(list)
        # Neighbours in a dotted string. The first is empty after a computed part.
        self._by_pair: dict[tuple[str, str], list[Found]] = defaultdict(list)
        self._of_own_module: dict[str, list[Place]] = defaultdict(list)
        self._of_any_module: list[tuple[str, Place, set[str]]] = []
        self._of_fetched_modules: list[tuple[str, Place, set[str]]] = []
        self._passing_to_library: dict[tuple[str, str], list[Found]] = {}
        self._places = {
            path: modules.outlines[path].places for path in modules.outlines if path in used
        }
        for path, places in self._places.items():
            for place in places:
                self._index(path, place)

    def _index(self, path: str, place: Place) -> None:
        statement = place.statement
        if statement.kind == "import":
            self._imports[absolute(path, statement.target)].append((path, place))
        for hint in statement.hints:
            chain = tuple(hint.split("."))
            self._by_hint[path, chain[0]].append((chain, place))
        for read in statement.reads:
            chain = tuple(read.partition(".__dict__")[0].split("."))
            self._by_root[path, chain[0]].append((chain, place))
        for attribute in statement.attributes:
            self._by_attribute[attribute].append((path, place))
        for word in statement.strings:
            self._by_string[word].append((path, place))
            parts = re.split(r"[.:]+", word)
            for pair in pairwise(parts):
                self._by_pair[pair].append((path, place))
            if len(parts) > 2 or not parts[0]:  # as `mock.patch` names a method
                self._by_attribute[parts[-1]].append((path, place))
        for name in statement.dynamic:
            if name.endswith(".") and name != "." and any(map(statement.mentions, _PATCHES)):
                self._strings[tuple(name.split("."))[:-1]].append((path, place))
            if name == ".":
                self._of_own_module[path].append(place)
            elif name == "*":
                module = (each.statement for each in self._modules.outlines[path].places)
                around = place.function.walk() if place.function else module
                attributes = {each for nearby in around for each in nearby.attributes}
                is_recorded = self._only_fetches(path, statement)
                readers = self._of_fetched_modules if is_recorded else self._of_any_module
                readers.append((path, place, attributes))
            else:
                self._strings[tuple(name.split("."))].append((path, place))

    def _only_fetches(self, path: str, statement: Statement) -> bool:
        """Whether it gets its module from importlib's `import_module`, which the recorder sees."""
        bound = self._modules.outlines[path].bindings.get("import_module", ())
        is_imported = {each.statement.target for each in bound} == {_FETCH}
        calls = {each for each in statement.calls if each.endswith("import_module")}
        is_importlibs = bool(calls) and calls <= {_FETCH, *["import_module"] * is_imported}
        return is_importlibs and not any(map(statement.mentions, _FIND_OTHERWISE))

    def of_attribute(self, name: str) -> list[Found]:
        return self._by_attribute.get(name, [])

    @cached_property
    def reflective(self) -> list[Found]:
        """Those that can see any attribute of an object."""
        words = (found for word in _REFLECT for found in self.of_word(word))
        found = [*words, *(found for word in _REFLECT for found in self.of_attribute(word))]
        return [each for each in found if each[1].statement.writes != ("self.__dict__",)]

    def of_string(self, word: str) -> list[Found]:
        return self._by_string.get(word, [])

    def of_word(self, word: str) -> list[Found]:
        return self._by_word.get(word, [])

    @cached_property
    def _by_word(self) -> dict[str, list[Found]]:
        table = defaultdict(list)
        for path, places in self._places.items():
            for place in places:
                for word in place.statement.names:
                    table[word].append((path, place))
        return table

    def of_name(
        self, path: str, name: str, seen: set[tuple[str, Dotted]] | None = None
    ) -> Iterator[Found]:
        """Also under the names that imports give it, which are added to `seen`.

        The imports themselves are among them.
        """
        seen = set() if seen is None else seen
        waiting: list[tuple[str, Dotted]] = [(path, (name,))]
        while waiting:
            symbol = waiting.pop()
            if symbol not in seen:
                seen.add(symbol)
                yield from self._within(*symbol)
                yield from self._importers(*symbol, waiting)
                waiting += self._lazy_exports(*symbol)

    def passing_to_library(self, path: str, name: str) -> list[Found]:
        """Those that may give it to a library, which can read of it what it likes."""
        if (path, name) not in self._passing_to_library:
            self._passing_to_library[path, name] = []  # `of_name` may come back here, for its hints
            readers = self.of_name(path, name)
            found = [each for each in readers if passes_to_library(self._modules, *each, name)]
            self._passing_to_library[path, name] = found
        return self._passing_to_library[path, name]

    def of_submodule(self, name: Dotted) -> Iterator[Found]:
        """Those that reach a library's submodule through its package, and do not import it."""
        for length in range(1, len(name)):
            for importer, place in self._imports.get(name[:length], ()):
                own = self._modules.libraries_of(importer)
                if any(tuple(each.loads.split("."))[: len(name)] == name for each in own):
                    continue
                if place.statement.binds:
                    yield from self._within(importer, (place.statement.name, *name[length:]))
                elif place.function and any(s.mentions(name[-1]) for s in place.function.walk()):
                    yield importer, place

    def standard_submodules(self, is_module: Callable[[Dotted], bool]) -> list[Dotted]:
        """Of the standard library, that are read as attributes of their packages."""
        chains = {c[:2] for each in self._by_root.values() for c, _ in each if c[1:]}
        return sorted(c for c in chains if c[0] in sys.stdlib_module_names and is_module(c))

    def of_module(self, path: str, may_be_computed: bool = True) -> Iterator[Found]:
        """The statements that import it, or name it in a string, or may compute its name."""
        names = set(self._modules.names_of(path))
        for importers in self._imports.values():
            for importer, place in importers:
                if _starts_with_any(absolute(importer, place.statement.loads), names):
                    yield importer, place
        for name, found in self._strings.items():
            if _starts_with_any(name, names):
                yield from found
        for importer, place, _ in (*self._of_any_module, *self._of_fetched_modules):
            if may_be_computed or any(map(place.statement.mentions, _LOAD_BY_PATH)):
                yield importer, place

    def guards_of(self, path: str) -> Iterator[Found]:
        """The `try` statements around imports of a module."""
        for importer, place in self.of_module(path):
            for depth, parent in enumerate(place.parents):
                if parent.kind == "try" and place.statement.kind == "import":
                    yield importer, Place(parent, place.parents[:depth])

    def _within(self, path: str, name: Dotted) -> Iterator[Found]:
        # A chain that stops short uses a module as a value, and anything may be read from it.
        for chain, place in self._by_root.get((path, name[0]), ()):
            if chain[: len(name)] == name[: len(chain)]:
                yield path, place
        # A library that reads a function's annotations may build its arguments from them.
        for chain, place in self._by_hint.get((path, name[0]), ()):
            function = place.statement
            if chain[: len(name)] != name[: len(chain)]:
                continue
            # Of a class, it calls only the special methods unless it has inspected the others.
            if not place.owner or place.owner.kind != "class" or function.is_special:
                yield from self.passing_to_library(path, (place.owner or function).name)
            if self.of_attribute("__annotations__") or self._was_inspected(path, function):
                yield from ((path, each) for each in place.inside)

    def _importers(
        self, path: str, name: Dotted, exports: list[tuple[str, Dotted]]
    ) -> Iterator[Found]:
        for module in self._modules.names_of(path):  # a string may be the end of a longer name
            for length in range(len(module) + 1, len(module + name) + 1):
                yield from self._strings.get((module + name)[:length], ())
        for module in self._modules.names_in_use(path, self._roots):
            full = module + name
            for length in range(1, len(full) + 1):
                rest = full[length:]
                for importer, place in self._imports.get(full[:length], ()):
                    alias = (place.statement.name, *rest)
                    if not place.statement.binds:  # in a function, which may use any of it
                        yield from [(importer, place)] * (not rest or _is_used(place))
                    elif len(rest) > 1:  # not passed on again, or a cycle would never end
                        yield from self._within(importer, alias)
                    else:
                        exports.append((importer, alias))
                        yield from [(importer, place)] * (not rest)
                yield from self._strings.get(full[:length], ()) if length <= len(module) else ()
            exports += ((importer, name) for importer, _ in self._imports.get((*module, "*"), ()))
        if len(name) == 1:
            for before in (parts_of(path)[-1], ""):
                yield from self._by_pair.get((before, name[0]), ())
            yield from ((path, place) for place in self._of_own_module.get(path, ()))
            for importer, place, attributes in self._of_any_module:
                if {"*", name[0]} & attributes:
                    yield importer, place
        for importer, place, attributes in self._of_fetched_modules:
            if {"*", name[-1]} & attributes and self._was_fetched(path, importer):
                yield importer, place

    def _lazy_exports(self, path: str, name: Dotted) -> Iterator[tuple[str, Dotted]]:
        """A package that looks its attributes up by itself may offer any name below it."""
        folder = dirname("/".join(parts_of(path)))
        while folder:
            package = f"{folder}/__init__.py"
            outline = self._modules.outlines.get(package)
            if outline and ("__getattr__" in outline.bindings or package in self._of_own_module):
                yield package, name
            folder = dirname(folder)


def _is_used(local_import: Place) -> bool:
    """Or else it is there for what loading the module does, which is followed apart."""
    function, words = local_import.function, (local_import.statement.name, "eval", "exec", "locals")
    return not function or any(word in each.names for each in function.walk() for word in words)


def _starts_with_any(name: Dotted, prefixes: set[Dotted]) -> bool:
    return any(name[:length] in prefixes for length in range(1, len(name) + 1))
