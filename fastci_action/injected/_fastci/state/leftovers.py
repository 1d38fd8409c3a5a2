"""Watches what a test leaves behind in its process, for the tests after it to find."""

from __future__ import annotations

import gc
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import _lru_cache_wrapper
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

from _fastci.runtime import gc_tuning
from _fastci.runtime.finalizers import classes_of
from _fastci.secrets.credentials import is_named_as_secret
from _fastci.state import process_state
from _fastci.state.differences import ABSENT, Difference, differences, is_named_as_cache
from _fastci.state.generators import Generators
from _fastci.state.parts import Items, Node, address, class_in
from _fastci.state.snapshots import Observer
from _fastci.state.stamps import TensorStamp
from _fastci.state.watched import Libraries, Root, Watched
from _fastci.trace import tracing, writes
from _fastci.trace.recorder import Recorder

Slot = tuple[str, str, int]  # as a `Leftover`'s path, name and slot
Changes = dict[Slot, tuple[int, int, int]]  # its `before`, `after` and `step`

_ROOTS_AT_ONCE = 48  # under one signature: fewer are quicker to look at when it changes
# Of one name; more are summed up in one. Which parts a test fills depends on the tests before it.
_MOST_CHANGED, _MOST_FILLED = 16, 128
# A temporary path, a UUID or a time.
_TEMPORARY = re.compile(
    r"/tmp/[^\s:'\"]*|[^\s:'\"]*/pytest-of-[^\s:'\"]*"
    r"|[0-9a-f]{8}-?[0-9a-f]{4}-?[0-9a-f-]{20,}|\b20\d\d-?\d\d-?\d\d[-_T ]\d[\d:.-]+"
)
_OF_ONE_RUN = re.compile(r"(?<![a-z])(port|pid)s?(?![a-z])", re.IGNORECASE)
_KEPT_HASH = re.compile(r"\b_+hash")  # as `__hash__` may keep, which depends on the process's seed
_DAY = 86_400
_SHORTEST_SECRET = 6
_generators = Generators()


class Watcher:
    """Books each change to the test, or to the broader-scoped fixture that is at work."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._root = recorder, recorder.paths.root
        self._imported: set[str] = set()
        self._modules, self._now = len(sys.modules), time.time()
        self._observer, self._watched = Observer(), list[Watched]()
        self._fixtures: dict[str, Watched] = {}
        self._caches: dict[int, Watched] = {}
        self._own_modules, self._libraries = set[str](), set[int]()
        self._patches = Libraries(self._own_modules)
        self._owners = [""]
        self._booked: dict[str, Changes] = {}
        self._ready: list[list[object]] = []
        with tracing.paused(), self._guarded():
            self._watch_new_modules()

    def begin(self) -> None:
        """In the process that is to be watched, which may be a clone of the one that made this."""
        self._rank = os.environ.get("RANK", "")
        values = ((value, f"${name}") for name, value in os.environ.items())
        given = sorted((each for each in values if len(each[0]) >= _SHORTEST_SECRET), reverse=True)
        self._substitutes = [(self._root, "."), *given]
        self._variables, self._settings = process_state.variables(), process_state.settings()
        with tracing.paused(), self._guarded():
            self._watch_new_modules()
            _generators.attribute_to("<import>")

    def watch_imports(self) -> None:
        """What an import does is its own, since whichever test comes first sets it off."""
        tracing.around_imports = self._book, self._end_import

    def watch_parameters(self, tests: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """An object that a mark gives to several tests of a file, each with its parameters."""
        given: dict[tuple[str, int], list[Any]] = {}
        with tracing.paused(), self._guarded():
            for path, parameters in tests:
                for value in filter(self._observer.can_change, parameters.values()):
                    given.setdefault((path, address(value)), []).append(value)
            shared: dict[str, dict[int, Any]] = {}
            for (path, _), values in (each for each in given.items() if len(each[1]) > 1):
                own = shared.setdefault(path, {})
                own[len(own)] = values[0]
            self._fixtures["<parameters>"] = self._watch([("", "<parameters> ", shared)])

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
        if value is not None:
            with tracing.paused(), self._guarded():
                self._fixtures[name] = self._watch([("", "<fixture> ", {name: value})])

    def leftovers(self) -> list[list[object]]:
        """Since this was last asked, each as a `Leftover`."""
        self._book()
        self._finish("")
        found, self._ready = self._ready, []
        return found

    def draws(self) -> list[list[object]]:
        """As far as `leftovers` has looked, each as a `Draw`. An import's are nobody's."""
        return [each for each in _generators.take() if not str(each[2]).startswith("<import>")]

    def note_what_is_hidden(self) -> None:
        """The names of modules within whose values a test could leave something unseen."""
        with tracing.paused(), self._guarded():
            roots = (root for each in self._watched for root in each.roots if not root[1])
            for path, _, namespace in roots:
                for name, value in list(namespace.items()):
                    if name[:2] != "__" and not self._observer.sees_all_of(value):
                        self._recorder.note("probed", f"<hidden> {path} {name}")
            self._recorder.note("probed", "<hidden> ")

    def note_instances(self, is_whole: bool) -> None:
        """The project's classes of which collection has left any, for tests to share."""
        with tracing.paused(), self._guarded():
            gc.collect(1)  # older garbage is rare, and takes long to find
            alive = classes_of(gc_tuning.unfrozen_objects())
            outermost = {each.__qualname__.partition(".")[0] for each in alive.values()}
            roots = (root for each in self._watched for root in each.roots if not root[1])
            for _, _, namespace in roots:
                for name, value in list(namespace.items()):
                    if name in outermost or address(value) in alive:
                        self._recorder.note("probed", f"<alive> {name}")
            if is_whole and gc.get_freeze_count() < gc_tuning.FROZEN_BY_PYTHON:
                self._recorder.note("probed", "<alive> ")

    def has_changed_state(self) -> bool:
        """Since this was last asked, and in more than a cache or a generator with no seed."""
        names = [str(name) for _, name, *_ in self.leftovers()]
        is_seeded = any("seeded" in each or each[-1] for each in self.draws())
        return is_seeded or not all(name.endswith("()") for name in names)

    def _finish(self, owner: str) -> None:
        changes = self._booked.pop(owner, {}).items()
        self._ready += (
            [*s, old, new, owner, step] for s, (old, new, step) in changes if old != new
        )

    def _book(self, owner: str = "") -> None:
        booked = self._booked.setdefault(owner or self._owners[-1], {})
        with tracing.paused(), self._guarded():
            _generators.attribute_to(owner or self._owners[-1])
            for slot, (before, after, step) in self._take().items():
                first, _, steps = booked.get(slot, (before, 0, 0))
                booked[slot] = first, after, steps + step

    def _end_import(self, path: str) -> None:
        self._book(f"<import> {path}")
        self._finish(f"<import> {path}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A process can hold anything, and no object in it may fail a test."""
        try:
            yield
        except Exception as error:
            self._recorder.note("blind", f"watching its state raised {type(error).__name__}")

    def _watch(self, roots: list[Root]) -> Watched:
        return Watched(roots, self._observer, self._root, self._caches.keys())

    def _watch_caches(self, roots: list[Root]) -> None:
        """Each by itself, since most tests change some, and need not have all else looked at."""
        for path, prefix, namespace in roots:
            for name, value in list(namespace.items()):
                is_new = type(value) is _lru_cache_wrapper and address(value) not in self._caches
                if is_new and (prefix or value.__module__ == namespace.get("__name__")):
                    own = path, prefix, {name: value, "__name__": value.__module__}
                    self._caches[address(value)] = Watched([own], self._observer, self._root)

    def _take(self) -> Changes:
        variables, settings = process_state.variables(), process_state.settings()
        # A library that has just been imported brings its settings and loggers along.
        known = Node(settings | self._settings)
        if len(sys.modules) == self._modules:
            loggers = (name for name in settings if name.startswith(process_state.LOGGER))
            known |= {n: process_state.NEW_LOGGER for n in loggers if n not in self._settings}
        self._modules = len(sys.modules)
        pairs: list[tuple[Root, Node, Node]] = [(("", "", {}), known, settings)]
        if variables != self._variables:
            old, new = map(process_state.named, (self._variables, variables))
            for name in writes.set_by_libraries:
                old.pop(name, None), new.pop(name, None)
            pairs.append((("", "", {}), old, new))
        writes.set_by_libraries.clear()
        self._variables, self._settings = variables, settings
        found: Changes = {}
        watched: list[Watched | Libraries] = [*self._watched, self._patches]
        watched += (*self._fixtures.values(), *self._caches.values())
        for (path, prefix, names), old, new in (*pairs, *(c for w in watched for c in w.changes())):
            for name in old.keys() | new.keys() if old != new else ():
                before, after = old.get(name, ABSENT), new.get(name, ABSENT)
                is_import = before is ABSENT and str(after).startswith("<module ")
                held: Any = names.get(name)
                is_cached = type(held) is _lru_cache_wrapper
                is_alias = is_cached and not prefix and held.__module__ != names.get("__name__")
                if before != after and not is_import and not is_alias:
                    is_cache = is_cached or is_named_as_cache(name)
                    changes = list(differences((), before, after, bool(path and is_cache)))
                    for suffix in ("", "()"):
                        some = [each for each in changes if each.is_in_cache == bool(suffix)]
                        found |= self._slots(path, prefix + name + suffix, some)
        for path in self._watch_new_modules():  # its classes are no longer those that others hold
            self._booked.setdefault("", {})["", f"the import of {path}", 0] = 1, 2, 0
        return found

    def _slots(self, path: str, name: str, changes: list[Difference]) -> Changes:
        at_place: dict[int, set[tuple[int, int, int]]] = {}  # objects as keys share one
        for each in changes:
            part = f"{name} {each.keys[-1:]}"
            old, new, step = (self._hash(v, part) for v in (each.before, each.after, each.step))
            place = self._hash((self._rank, each.place), name="")
            at_place.setdefault(place, set()).add((old, new, step))
        found = {
            (path, name, place ^ number): row
            for place, alike in at_place.items()
            for number, row in enumerate(sorted(alike))
        }
        changed = sum(bool(old or step) for old, _, step in found.values())
        if changed <= _MOST_CHANGED and len(found) <= _MOST_FILLED:
            return found
        rows = ((old, new and new ^ slot[2], step) for slot, (old, new, step) in found.items())
        sides = (sorted(filter(None, side)) for side in zip(*rows, strict=True))
        old, new, step = (self._hash(side, name="") if side else 0 for side in sides)
        return {(path, name, self._hash(self._rank, name="")): (old, new, step)}

    def _hash(self, value: object, name: str) -> int:
        """0 for a value that is not there yet."""
        if value is ABSENT or value is None:
            return 0
        return crc32(ascii(self._plain(value, name)).encode()) or 1

    def _plain(self, value: object, name: object) -> object:
        """The same in every run, and of a long string too little to confirm a guess at it."""
        if type(value) is Items and _OF_ONE_RUN.search(str(name)):  # a pool that tests take from
            return "<set>"
        if isinstance(value, Node):
            return self._digest(value)
        if _OF_ONE_RUN.search(str(name)) or (type(value) is int and _KEPT_HASH.search(str(name))):
            return "<set>"
        if type(value) is TensorStamp:  # one that is new may be random
            return value.facts
        if isinstance(value, (int, float)) and self._now - _DAY < value < self._now + _DAY:
            return "<time>"
        if type(value) is tuple:
            return [self._plain(each, name) for each in value]
        if not isinstance(value, (str, bytes)):
            return hex(value) if type(value) is int else value
        if _is_secret(str(name)) and len(value) >= _SHORTEST_SECRET:
            return "<set>"
        text = ascii(value)[1:-1]
        for given, substitute in self._substitutes:
            text = text.replace(given, substitute)
        text = _TEMPORARY.sub("<temporary>", text)
        is_label = text.startswith(("<", "torch.")) or len(text) < _SHORTEST_SECRET
        return text if is_label else crc32(text.encode()) & 0xFFF

    def _digest(self, node: Node) -> int:
        """Written out, a value would double with each level, and with each way to a shared part."""
        if node.digest is None:
            parts = ((self._plain(key, ""), self._plain(each, key)) for key, each in node.items())
            node.digest = crc32("".join(sorted(map(ascii, parts))).encode())
        return node.digest

    def _watch_new_modules(self) -> set[str]:
        """Returns those that were imported for a second time."""
        modules = tracing.take_imported()
        again = self._imported.intersection(path for path, _ in modules)
        self._imported.update(path for path, _ in modules)
        self._own_modules.update(str(namespace.get("__name__")) for _, namespace in modules)
        roots = [root for module in modules for root in self._roots_of(*module)]
        self._watch_caches(roots)
        if roots and self._watched and len(self._watched[-1].roots) < _ROOTS_AT_ONCE:
            roots[:0] = self._watched.pop().roots
        for start in range(0, len(roots), _ROOTS_AT_ONCE):
            self._watched.append(self._watch(roots[start : start + _ROOTS_AT_ONCE]))
        if modules:
            self._watch_libraries([each for _, names in modules for each in list(names.values())])
        return again

    def _watch_libraries(self, held: list[Any]) -> None:
        """Those of the modules and classes that the project holds, or that tests often patch."""
        held += map(sys.modules.get, process_state.PATCHED_OFTEN)
        held += (class_in(*each) for each in process_state.PATCHED_CLASSES)
        for each in held:
            is_class = issubclass(type(each), type)
            if (is_class or type(each) is ModuleType) and address(each) not in self._libraries:
                self._libraries.add(address(each))
                names = gc.get_referents(vars(each))[0] if is_class else vars(each)
                module = names.get("__module__" if is_class else "__name__")
                if module not in self._own_modules:
                    self._patches.add(("", f"{each.__name__ if is_class else module}.", names))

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


def _is_secret(name: str) -> bool:
    if name.startswith("$"):
        return is_named_as_secret(name[1:].partition(" ")[0])
    return is_named_as_secret(name, in_code=True)
