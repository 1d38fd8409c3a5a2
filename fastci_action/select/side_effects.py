"""State that one actor builds and others use without running the code that built it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from operator import or_

from fastci_action.evidence.model import FILE, Actor, Function
from fastci_action.select.calls import actors_past_cap, callers_of, may_be_called_unnamed, naming
from fastci_action.select.classes import member_of
from fastci_action.select.effects import (
    Attribute,
    Effect,
    Entry,
    Instance,
    LibraryState,
    Name,
    writes_of,
)
from fastci_action.select.graph import Graph
from fastci_action.select.model import HIDDEN, LIBRARY_READ, SIGNATURES
from fastci_action.select.modules import Modules
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Place, Statement

_CACHES = re.compile(r"cache|memo|once|lazy", re.IGNORECASE)
_MANY_ACTORS = 8


class SideEffects:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._evidence, self._recorded = graph, graph.evidence, graph.old
        self._followed: dict[Function, set[Actor]] = defaultdict(set)

    def built_through(self, functions: Iterable[Function], actors: set[Actor]) -> Iterator[Effect]:
        """What these actors stored, in the functions or in any that led to them."""
        waiting = [(function, actors) for function in functions]
        while waiting:
            function, actors = waiting.pop()
            place = self._recorded.outlines[function.path].functions.get(function.line)
            ran = {
                use.actor: use.lines
                for use in self._evidence.uses[function.path]
                if use.how == "ran" and use.actor in actors and use.lines >> function.line & 1
            }
            actors = ran.keys() - self._followed[function]
            if not actors:
                continue
            self._followed[function] |= actors
            callers = callers_of(self._graph, function)
            if place and Function(function.path, FILE) in callers:
                busy = actors & actors_past_cap(self._graph, function)
                possible = set(self._possible_callers(function.path, place, busy) if busy else ())
                waiting += ((caller, busy) for caller in sorted(possible))
            callers.update(self._named_callers(function.path, place))
            waiting += ((caller, actors) for caller in sorted(callers) if caller.line != FILE)
            if place and not place.statement.name.startswith("test"):
                lines = 0
                for actor in actors:
                    lines |= ran[actor]
                yield from self._stored_by(function.path, place, lines, actors)

    def own_inspectors(self, path: str, actors: set[Actor]) -> list[Function] | None:
        """The functions in which these read its signatures, if what they keep can be followed."""
        uses = self._evidence.uses
        own, other = ({use.actor for use in uses[key + path]} for key in (SIGNATURES, LIBRARY_READ))
        if not actors <= own - other:
            return None
        readers = [reader for _, reader in self._evidence.calls[SIGNATURES + path]]
        above = list(readers)
        for function in above:
            place = self._recorded.outlines[function.path].functions.get(function.line)
            if place and any("@" in each.writes for each in place.statement.walk()):
                return None  # it may note it on the very function or class
            above += callers_of(self._graph, function).difference(above)
        return readers

    def _possible_callers(self, path: str, callee: Place, actors: set[Actor]) -> Iterator[Function]:
        """Of a function that was called too often for each caller to be seen."""
        named = naming(self._graph, path, callee)
        yield from (Function(file, p.function.first) for file, p in named if p.function)
        if may_be_called_unnamed(self._graph, path, callee, actors):
            busy = actors_past_cap(self._graph, Function(path, callee.statement.first))
            yield from (each for each in self._caching if not self._is_known_well(each, busy))

    def _is_known_well(self, function: Function, besides: set[Actor]) -> bool:
        """Many others ran the same lines of it, so whom it calls is in the evidence."""
        lines = self._recorded.outlines[function.path].functions[function.line].statement.lines
        runs = [u for u in self._evidence.uses[function.path] if u.how == "ran" and u.lines & lines]
        others = [use.lines for use in runs if use.actor not in besides]
        unseen = lines & ~reduce(or_, others, 0)
        return len(others) >= _MANY_ACTORS and not any(use.lines & unseen for use in runs)

    @cached_property
    def _caching(self) -> list[Function]:
        def keeps(function: Statement) -> bool:
            kept = (n for each in function.walk() for n in each.writes if n[:4] != "self")
            sets_global = any(
                each.binds for block in function.blocks for s in block for each in s.walk()
            )
            return sets_global or any(map(_CACHES.search, (*function.decorators, *kept)))

        return [
            Function(path, line)
            for path in self._recorded.outlines
            if path in self._graph.used_files
            for line, place in self._recorded.outlines[path].functions.items()
            if keeps(place.statement)
        ]

    def _named_callers(self, path: str, callee: Place | None) -> Iterator[Function]:
        """Evidence of format 1 does not say which functions were called too often."""
        for place in (
            self._recorded.outlines[path].users.get(callee.statement.name, ()) if callee else ()
        ):
            if place.function:
                yield Function(path, place.function.first)

    def _stored_by(
        self, path: str, function: Place, ran: Lines, actors: set[Actor]
    ) -> Iterator[Effect]:
        definition = function.statement
        if any(_CACHES.search(name) for name in definition.decorators):
            is_of_class = {"classmethod", "staticmethod"} & set(definition.decorators)
            if not function.owner:
                yield Name(path, definition.name)
            elif function.function:
                yield Entry(path, Place(function.function))
            elif is_of_class:
                yield Attribute(definition.name)
            else:
                yield Instance(path, function.owner, definition.name, frozenset(actors))
        for user in self._recorded.outlines[path].users.get(definition.name, ()):
            if any(map(_CACHES.search, user.statement.calls)):  # as in `f = cache(g)`
                yield from (Name(path, name) for name in user.statement.binds)
        for place in function.walk():
            if place.function is definition and place.statement.header_lines & ran:
                yield from self.left_by(self._recorded, path, place, place.statement, actors)

    def left_by(
        self, modules: Modules, path: str, place: Place, statement: Statement, actors: set[Actor]
    ) -> Iterator[Effect]:
        """What one statement in a function, at or within `place`, stores."""
        yield from (Name(path, name) for name in statement.binds)
        # A test's changes to another package, such as os.environ, are its own to undo.
        at_import = any(actor.kind == "import" for actor in actors)
        for effect in writes_of(modules, path, statement):
            if isinstance(effect, Attribute) and _writes_own_class(place, statement):
                method = Place(place.parents[1], place.parents[:1])
                yield member_of(self._graph, modules, path, method, effect.name)
            elif modules is self._recorded and self._is_always_put_back(effect, actors):
                continue
            elif at_import or not isinstance(effect, LibraryState):
                yield effect
        if _mutates_an_argument(modules, path, statement):
            yield from _objects_read(modules, path, statement)
        function, owner = place.function, place.owner
        if modules is not self._recorded or not function or not owner:
            return
        for written in statement.writes:
            root, attribute, *inside = (*written.split("."), "")
            if root == "self" and attribute:
                for each in owner.walk() if any(inside) else ():
                    if f"self.{attribute}" in each.writes and not each.calls:  # it is an alias
                        yield from _objects_read(modules, path, each)
                if _is_kept_by_class(owner, attribute, in_place=any(inside)):
                    yield Attribute(attribute)
                elif function.name not in ("__init__", "__post_init__"):
                    yield Instance(path, owner, attribute, frozenset(actors))
            elif root == "^":
                keeper = Place(function, place.parents[: place.parents.index(function)])
                if function is owner or self._is_closure_shared(path, keeper, owner):
                    yield Entry(path, keeper)

    def _is_closure_shared(self, path: str, closure: Place, owner: Statement) -> bool:
        """It is not, where whoever calls one has also made one."""
        maker = closure.function
        if not self._graph.creators_of(path, owner):
            return False
        if not maker:
            return True
        inside = closure.statement.lines & ~closure.statement.header_lines
        around = maker.lines & ~maker.header_lines & ~closure.statement.lines
        uses = (use for use in self._evidence.uses[path] if use.how == "ran")
        return any(use.lines & inside and not use.lines & around for use in uses)

    def _is_always_put_back(self, state: Effect, actors: set[Actor]) -> bool:
        """Then a test that begins to leave it changed is seen to, and its followers run."""
        if not isinstance(state, Name):
            return False
        bindings = self._recorded.outlines[state.path].bindings.get(state.name, ())
        if not bindings or any(each.statement.kind != "other" for each in bindings):
            return False
        tests, uses = self._evidence.tests, self._evidence.uses
        recordings = [tests.get(each.name) if each.kind == "test" else None for each in actors]
        if not all(each and not each.processes and not each.blind_spot for each in recordings):
            return False
        is_watched = uses[HIDDEN] and not uses[f"{HIDDEN}{state.path} {state.name}"]
        return bool(actors and is_watched) and (state.path, state.name) not in self._left_changed

    @cached_property
    def _left_changed(self) -> set[tuple[str, str]]:
        leftovers = (each for test in self._evidence.tests.values() for each in test.leftovers)
        return {(each.path, each.name.removesuffix("()")) for each in leftovers}


def _mutates_an_argument(modules: Modules, path: str, statement: Statement) -> bool:
    """Whether it calls a function that changes an argument."""
    calls = statement.calls if set(statement.reads) - set(statement.calls) else ()
    callees = (each for call in calls for each in modules.definitions(path, tuple(call.split("."))))
    return any("@" in each.writes for callee in callees for each in callee.place.statement.walk())


def _writes_own_class(place: Place, statement: Statement) -> bool:
    """In a method, as `type(self).count += 1` does. Elsewhere `cls` may be any class."""
    kinds = [each.kind for each in place.parents]
    if kinds[:2] != ["class", "def"] or {"class", "def"}.intersection(kinds[2:]):
        return False
    is_of_self = statement.mentions("self") and not statement.mentions("cls")
    is_own = is_of_self or "classmethod" in place.parents[1].decorators
    return is_own and all(each.startswith("cls.") for each in statement.writes)


def _objects_read(modules: Modules, path: str, statement: Statement) -> Iterator[Name]:
    """Those of the top level that may be changed in place, as plain constants cannot."""
    for read in set(statement.reads).difference(statement.calls):
        for file, place, _ in modules.definitions(path, tuple(read.split("."))):
            if place.statement.makes_object:
                yield from (Name(file, name) for name in place.statement.binds)


def _is_kept_by_class(owner: Statement, attribute: str, in_place: bool) -> bool:
    """In a container that the class body made, or in a `__dict__` that all instances share."""
    if in_place and any(
        attribute in each.binds and each.kind == "other" for each in owner.blocks[0]
    ):
        return True
    return attribute != "__dict__" and any("self.__dict__" in each.writes for each in owner.walk())
