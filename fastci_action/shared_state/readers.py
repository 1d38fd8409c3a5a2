"""Which tests can see a piece of state."""

from collections.abc import Collection, Iterable
from functools import cache
from posixpath import dirname

from fastci_action.evidence.model import Actor
from fastci_action.select import Graph, Reason
from fastci_action.select.flow import Flow
from fastci_action.select.model import Cause
from fastci_action.shared_state.timeline import FILE, FIXTURE, PARAMETERS, State


class StateReaders:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._evidence = graph, graph.evidence
        self.recorded, self.writing = cache(self._recorded), cache(self._writing)
        self._words_of, self._words_around = cache(self._new_words), cache(_words_around)

    def _recorded(self, state: State) -> Collection[str]:
        """Those that could on the base."""
        flow, reason = Flow(self._graph, follows_state=False), Reason("depends", "", Cause("", ""))
        if state.path in self._graph.old.outlines:
            flow.state_changed(state.path, state.name.removesuffix("()"))
        elif state.name.startswith("$"):
            flow.variable_changed(state.name[1:])
        elif state.name.startswith(FIXTURE):
            flow.reach(
                Actor("fixture", state.name.removeprefix(FIXTURE).removesuffix("()")), reason
            )
        elif state.name.startswith(FILE):
            path, uses = state.name.removeprefix(FILE), self._evidence.uses
            listings = (use for use in uses[dirname(path)] if use.how == "listed" and "/" in path)
            for use in (*uses[path], *listings):
                if use.how in ("opened", "probed", "listed") and use.actor.kind != "session":
                    flow.reach(use.actor, reason)
        elif state.name.startswith(PARAMETERS):
            path = state.name.removeprefix(PARAMETERS).removesuffix("()")
            return {test for test, each in self._evidence.tests.items() if each.case.path == path}
        elif not state.path:
            return self._evidence.tests
        found = flow.finish()
        return self._evidence.tests if found.everything else found.reasons

    def _writing(self, state: State) -> Collection[str]:
        """Those that assigned to it, or to a part of it, whether or not that changed it."""
        found: set[str] = set()
        if state.path not in self._graph.old.outlines:
            return found
        word, readers = _word(state), self._graph.readers
        for path, place in (*readers.of_word(word), *readers.of_attribute(word)):
            if place.function and (place.statement.writes or word in place.statement.binds):
                uses = self._graph.uses_of(path, place.statement.header_lines, place)
                found.update(use.actor.name for use in uses if use.actor.kind == "test")
        return found

    def sets_for_itself(self, test: str, state: State) -> bool:
        """Such as MASTER_PORT, so that it does not matter what an earlier test left there."""
        uses = self._evidence.uses[f"<set> {state.name}"] if state.name[0] == "$" else ()
        return any(use.actor == Actor("test", test) for use in uses)

    def may_begin_to_read(self, state: State, reasons: Iterable[Reason]) -> bool:
        """Whether the edits that reach a test lead to code that names the state."""
        word = _word(state)
        return any(word in self._words_of(each.cause) for each in reasons if each.cause)

    def is_named_around(self, state: State, reasons: Iterable[Reason]) -> bool:
        """Whether an edited function names it, as one with a path for a cache's hits does."""
        word = _word(state)
        return any(word in self._words_around(each.cause) for each in reasons if each.cause)

    def _new_words(self, cause: Cause) -> set[str]:
        edit, modules = cause.edit, self._graph.new
        if not edit or cause.path not in modules.outlines:
            return set()
        old = [each for place in edit.old for each in place.statement.walk()]
        words = {word for each in edit.new_statements for word in each.names + each.attributes}
        words -= {word for each in old for word in each.names + each.attributes}
        reads = {read for each in edit.new_statements for read in each.reads}
        waiting = [(cause.path, each) for each in reads.difference(*(each.reads for each in old))]
        seen = set(waiting)
        while waiting:
            path, read = waiting.pop()
            for found in modules.definitions(path, tuple(read.split("."))):
                for statement in found.place.statement.walk():
                    words.update(statement.names + statement.attributes + statement.binds)
                    further = {(found.path, each) for each in statement.reads} - seen
                    seen |= further
                    waiting += further
        return words


def _words_around(cause: Cause) -> set[str]:
    places = (*cause.edit.old, *cause.edit.new) if cause.edit else ()
    functions = {place.function for place in places if place.function}
    return {word for f in functions for each in f.walk() for word in each.names + each.attributes}


def _word(state: State) -> str:
    return state.name.removesuffix("()").rpartition("::")[2].rpartition(".")[2].lstrip("$")
