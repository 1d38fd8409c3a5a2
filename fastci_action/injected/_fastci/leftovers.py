"""Watches what a test leaves behind in its process, for the tests after it to find."""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

from _fastci import process_state, tracing, writes
from _fastci.snapshots import Attributes, Items, Node, Observer, address
from _fastci.system import real

Slot = tuple[str, str, int]  # as a `Leftover`'s path, name and slot
Changes = dict[Slot, tuple[int, int]]  # its `before` and `after`
Keys = tuple[object, ...]  # the way from a name to a part of its value
Root = tuple[str, str, dict[Any, Any]]  # a path, the start of its names, and a namespace

_ROOTS_AT_ONCE = 48  # under one signature: fewer are quicker to look at when it changes
_MOST_SLOTS = 16  # of one name
_ABSENT = object()
# Of pytest's assertions, of abstract classes and of unittest.
_BOOKKEEPING = ("@", "_abc_", "tearDown_exceptions", "_class_cleanups", "_classSetupFailed")
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_TEMPORARY = re.compile(r"/tmp/[^\s:'\"]*|[^\s:'\"]*/pytest-of-[^\s:'\"]*")
# Their values differ in every run, or must not be guessed from a hash.
_UNCOMPARED = re.compile(
    r"(?<![a-z])(port|pid|token|(api_?|access_?|private_?)key|secret|auth)(?![a-z])|passw|credent",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6


class _Watched:
    def __init__(self, roots: list[Root], observer: Observer) -> None:
        self.roots, self._observer = roots, observer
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
        return self._observer.signature([namespace for _, _, namespace in self.roots])

    def _snap(self) -> list[Node]:
        seen: dict[int, Node] = {}
        names = (list(namespace.items()) for _, _, namespace in self.roots)
        own = (Node(item for item in each if _is_state(item[0])) for each in names)
        return [self._observer.snapshot(each, seen) for each in own]


class _Libraries(_Watched):
    def __init__(self, roots: list[Root], observer: Observer, own_modules: set[str]) -> None:
        self._own_modules = own_modules
        super().__init__(roots, observer)

    def _sign(self) -> object:
        return hash(tuple(map(address, gc.get_referents(*(each[2] for each in self.roots)))))

    def _snap(self) -> list[Node]:
        return [process_state.patches_in(each[2], self._own_modules) for each in self.roots]


class _Folder(_Watched):
    """A fixture's, in which one test may save what the next one loads."""

    def _sign(self) -> object:
        return self._snap()

    def _snap(self) -> list[Node]:
        [(name, folder)] = self.roots[0][2].items()
        files = Node()
        with suppress(OSError):
            for each in real.listdir(folder):
                files[each] = real.stat(f"{folder}/{each}").st_mtime_ns
        return [Node({name: files})]


def _is_state(name: object) -> bool:
    return type(name) is str and not name.endswith("__") and not name.startswith(_BOOKKEEPING)


class Watcher:
    """Books each change to the test, or to the broader-scoped fixture that is at work."""

    def __init__(self, root: str) -> None:
        self._observer, self._watched = Observer(), list[_Watched]()
        self._fixtures: dict[str, _Watched] = {}
        self._own_modules, self._libraries = set[str](), set[int]()
        self._patches = _Libraries([], self._observer, self._own_modules)
        self._owners = [""]
        self._booked: dict[str, Changes] = {}
        self._ready: list[list[object]] = []
        self._rank = os.environ.get("RANK", "")
        values = ((value, f"${name}") for name, value in os.environ.items())
        given = sorted((each for each in values if len(each[0]) >= _SHORTEST_SECRET), reverse=True)
        self._substitutes = [(root, "."), *given]
        with tracing.paused():
            self._variables, self._settings = process_state.variables(), process_state.settings()
            self._watch_new_modules()

    def watch_imports(self) -> None:
        """What an import does belongs to no test: whichever comes first sets it off."""
        tracing.around_imports = self._book, self._skip

    def start_fixture(self, name: str) -> None:
        """Its set-up or its teardown."""
        self._book()
        self._fixtures.pop(name, None)
        self._owners.append(name)

    def end_fixture(self, name: str, is_over: bool, value: object = None) -> None:
        """A fixture `is_over` once no test that follows can see it put anything back."""
        self._book()
        self._owners.remove(name)
        if is_over:
            self._finish(name)
        root: Root = "", "<fixture> ", {name: value}
        with tracing.paused():
            if issubclass(type(value), Path):
                self._fixtures[name] = _Folder([root], self._observer)
            elif self._observer.can_change(value):
                self._fixtures[name] = _Watched([root], self._observer)

    def leftovers(self) -> list[list[object]]:
        """Since this was last asked, each as a `Leftover`."""
        self._book()
        self._finish("")
        found, self._ready = self._ready, []
        return found

    def _finish(self, owner: str) -> None:
        changes = self._booked.pop(owner, {}).items()
        self._ready += ([*slot, old, new, owner] for slot, (old, new) in changes if old != new)

    def _book(self) -> None:
        booked = self._booked.setdefault(self._owners[-1], {})
        with tracing.paused():
            for slot, (before, after) in self._take().items():
                booked[slot] = booked.get(slot, (before,))[0], after

    def _skip(self) -> None:
        self._take()

    def _take(self) -> Changes:
        variables, settings = process_state.variables(), process_state.settings()
        # A library that has just been imported brings its settings along.
        pairs: list[tuple[Root, Node, Node]] = [
            (("", "", {}), Node(settings | self._settings), settings)
        ]
        if variables != self._variables:
            old, new = map(process_state.named, (self._variables, variables))
            for name in writes.set_by_libraries:
                old.pop(name, None), new.pop(name, None)
            pairs.append((("", "", {}), old, new))
        writes.set_by_libraries.clear()
        self._variables, self._settings = variables, settings
        found: Changes = {}
        watched = (*self._watched, self._patches, *self._fixtures.values())
        for (path, prefix, names), old, new in (*pairs, *(c for w in watched for c in w.changes())):
            for name in old.keys() | new.keys() if old != new else ():
                before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
                is_import = before is _ABSENT and str(after).startswith("<module ")
                held: Any = names.get(name)
                is_cached = type(held) is _lru_cache_wrapper
                is_alias = is_cached and not prefix and held.__module__ != names.get("__name__")
                if before != after and not is_import and not is_alias:
                    is_cache = is_cached or _is_cache(name)
                    changes = list(_differences((), before, after, bool(path and is_cache)))
                    for suffix in ("", "()"):
                        some = [each[:3] for each in changes if each[3] == bool(suffix)]
                        found |= self._slots(path, prefix + name + suffix, some)
        self._watch_new_modules()
        return found

    def _slots(self, path: str, name: str, changes: list[tuple[Keys, object, object]]) -> Changes:
        found = {
            (path, name, self._hash((self._rank, keys), name="")): (
                self._hash(old, name=f"{name} {keys[-1:]}"),
                self._hash(new, name=f"{name} {keys[-1:]}"),
            )
            for keys, old, new in changes
        }
        if len(found) <= _MOST_SLOTS:
            return found
        sides = (sorted(filter(None, side)) for side in zip(*found.values(), strict=True))
        old, new = (self._hash(side, name="") if side else 0 for side in sides)
        return {(path, name, self._hash(self._rank, name="")): (old, new)}

    def _hash(self, value: object, name: str) -> int:
        """0 for a value that is not there yet."""
        if value is _ABSENT or value is None:
            return 0
        return crc32(ascii(self._plain(value, name)).encode()) or 1

    def _plain(self, value: object, name: object) -> object:
        """The same in every run, and of a long string too little to confirm a guess at it."""
        if isinstance(value, Node):
            parts = ((self._plain(key, ""), self._plain(each, key)) for key, each in value.items())
            return sorted(map(ascii, parts))
        if _UNCOMPARED.search(str(name)):
            return "<set>"
        if type(value) is tuple:
            return [self._plain(each, name) for each in value]
        if not isinstance(value, (str, bytes)):
            return hex(value) if type(value) is int else value
        text = ascii(value)[1:-1]
        for given, substitute in self._substitutes:
            text = text.replace(given, substitute)
        text = _TEMPORARY.sub("<temporary>", text)
        is_label = text.startswith(("<", "torch.")) or len(text) < _SHORTEST_SECRET
        return text if is_label else crc32(text.encode()) & 0xFFF

    def _watch_new_modules(self) -> None:
        modules, libraries = tracing.take_imported(), list[Root]()
        self._own_modules.update(str(namespace.get("__name__")) for _, namespace in modules)
        roots = [root for module in modules for root in self._roots_of(*module)]
        if roots and self._watched and len(self._watched[-1].roots) < _ROOTS_AT_ONCE:
            roots[:0] = self._watched.pop().roots
        for start in range(0, len(roots), _ROOTS_AT_ONCE):
            self._watched.append(_Watched(roots[start : start + _ROOTS_AT_ONCE], self._observer))
        held = [each for _, namespace in modules for each in list(namespace.values())]
        for module in (*held, *map(sys.modules.get, process_state.PATCHED_OFTEN)):
            if type(module) is ModuleType and address(module) not in self._libraries:
                self._libraries.add(address(module))
                if (name := vars(module).get("__name__")) not in self._own_modules:
                    libraries.append(("", f"{name}.", vars(module)))
        if libraries:
            roots = [*self._patches.roots, *libraries]
            self._patches = _Libraries(roots, self._observer, self._own_modules)

    def _roots_of(self, path: str, namespace: dict[str, Any], prefix: str = "") -> Iterator[Root]:
        """A module or class, the classes that it defines, and what its functions keep."""
        yield path, prefix, namespace
        kept, module = {}, namespace.get("__module__" if prefix else "__name__")
        for name, value in list(namespace.items()):
            kind = type(value)
            value = value.__func__ if kind in (classmethod, staticmethod) else value
            if type(value) is FunctionType and value.__module__ == module:
                if parts := list(filter(self._observer.can_change, _kept_by(value))):
                    kept[name] = parts
            elif issubclass(kind, type) and not prefix and vars(value).get("__module__") == module:
                yield from self._roots_of(path, gc.get_referents(vars(value))[0], f"{name}.")
        if kept:
            yield path, prefix, kept


def _kept_by(function: FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    if function.__code__.co_freevars != ("__class__",):
        yield from function.__closure__ or ()
    if vars(function).keys() - {"__wrapped__", "__isabstractmethod__", "pytestmark"}:
        yield vars(function)


def _is_cache(name: object) -> bool:
    return type(name) is str and bool(_CACHE.search(name))


def _differences(
    keys: Keys, before: Any, after: Any, in_cache: bool
) -> Iterator[tuple[Keys, object, object, bool]]:
    """Of a cache only the entries count, and not their order, their eviction or a tally of hits."""
    if not isinstance(before, Node) or type(before) is not type(after):
        if not (in_cache and after is _ABSENT):
            yield keys, before, after, in_cache
        return
    keeps_books = in_cache and type(after) is Attributes and (not keys or _is_cache(keys[-1]))
    for key in before.keys() | after.keys():
        old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
        is_books = keeps_books and (type(new) is Items or not isinstance(new, Node))
        if old is not new and old != new and not is_books:
            is_cache = in_cache or (type(after) is Attributes and _is_cache(key))
            yield from _differences((*keys, key), old, new, is_cache)
