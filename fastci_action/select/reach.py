"""Marks what a change can reach, each thing at most once, until nothing new is found.

Lines reach the actors that ran them. Top-level statements reach what they bind or write. Those
effects reach the statements that can see them, by the rules of `flow`.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from fastci_action.evidence.model import FORMER, Actor, Function
from fastci_action.select import top_level
from fastci_action.select.effects import Effect, IfRun, LibraryState, Name
from fastci_action.select.graph import Graph
from fastci_action.select.import_runs import Collected, ran_on_base
from fastci_action.select.model import Cause, Impact, Reason
from fastci_action.select.readers import Found
from fastci_action.select.side_effects import SideEffects
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Place
from fastci_action.source.roles import is_test_code

_COLLECTED = re.compile(r"(.*/)?test_[^/]*|.*_test\.py")
_SETS_UP_PACKAGE = re.compile(r"(setup|teardown)_module|(setUp|tearDown)Module")
_SESSION = Actor("session")


class Reach(ABC):
    def __init__(
        self, graph: Graph, follows_state: bool, impact: Impact, awaits_collection: bool
    ) -> None:
        self.impact = impact
        self.graph, self._evidence = graph, graph.evidence
        self._state, self._follows_state = SideEffects(graph), follows_state
        self._marked: set[object] = set()
        self._steps: deque[Callable[[], None]] = deque()
        self._reached: set[Actor] = set()
        self._awaits_collection = awaits_collection
        self._collected: Collected | None = None
        self._awaited: list[tuple[IfRun, Cause, str]] = []

    @abstractmethod
    def _follow(self, effect: Effect, cause: Cause) -> None:
        """Reaches the statements that can see it."""

    def finish(self) -> Impact:
        while self._steps and not self.impact.everything:
            self._steps.popleft()()
        return self.impact

    def resume(self, collected: Collected) -> None:
        self._collected, awaited, self._awaited = collected, self._awaited, []
        for each in awaited:
            self._if_run(*each)

    def top_level_changed(self, path: str, cause: Cause) -> None:
        if path not in self.impact.imports_at_risk:
            self.impact.imports_at_risk[path] = cause
            self.impact.needs_collection |= self.graph.may_be_collected(path)

    # From lines to actors, and from actors to tests

    def reach_readers(
        self, readers: Iterable[Found], cause: Cause, breaks_imports: bool = False
    ) -> None:
        for path, place in readers:
            statement = place.statement
            here = cause.then(f"{path}:{statement.first} reads it")
            reason = Reason("depends", f"depends on {cause}", here)
            if place.runs_at_import and statement.kind == "import" and not breaks_imports:
                self._tests_named(path, statement.name, reason)
                continue
            is_marked = place.runs_at_import and statement.is_only_marked
            if not is_marked and self.is_new((path, statement, "lines")):
                self.reach_lines(path, statement.reading_lines, place, reason)
            if place.runs_at_import and self.graph.ran_at_import(path, place):
                if statement.kind == "def" and statement.is_plain:  # it is read for a default
                    self.top_level_changed(path, here)
                    self.mark(top_level.of_signature(self.graph, self.graph.old, path, place), here)
                else:
                    self._later(self.statement_affected, path, place, here)

    def reach_lines(
        self,
        path: str,
        lines: Lines,
        place: Place,
        reason: Reason,
        among: Callable[[Actor], bool] | None = None,
    ) -> set[Actor]:
        uses = self.graph.uses_of(path, lines, place)
        uses = [use for use in uses if not among or among(use.actor)]
        actors = {use.actor for use in uses}
        for actor in actors:
            self.reach(actor, reason)
        if actors and reason.cause:
            around = (*place.parents, *place.statement.walk())
            functions = [Function(path, each.first) for each in around if each.kind == "def"]
            self.state_built_by(functions, actors, reason.cause)
            if inspecting := {use.actor for use in uses if use.how == "inspected"}:
                self._inspected(path, place, inspecting, reason.cause)
        return actors

    def _inspected(self, path: str, place: Place, by: set[Actor], cause: Cause) -> None:
        """What a library has read of its source or signature serves all who name it later."""
        if (readers := self._state.own_inspectors(path, by)) is not None:
            self.state_built_by(readers, by, cause)
        elif name := (place.owner or place.statement).name:
            self.mark([Name(path, name)], cause)

    def reach(self, actor: Actor, reason: Reason) -> None:
        cause = reason.cause
        assert cause
        self._reached.add(actor)
        if actor.kind == "test":
            if actor.name in self._evidence.tests:
                self.impact.add(actor.name, reason)
        elif actor.kind == "session":
            self.impact.add_everything(Reason("depends", f"pytest's start-up {reason.text}", cause))
        elif actor.kind == "import":
            if place := self.graph.old.outlines[actor.name].top_level_at(actor.line):
                step = f"{actor.name}:{actor.line} gets there during an import"
                self._later(self.statement_affected, actor.name, place, cause.then(step))
        elif actor != FORMER:
            shared = "torch.compile" if actor.kind == "compiler" else actor.name.rpartition("::")[2]
            indirect = Reason("depends", f"uses {shared}, which {reason.text}", cause)
            for test in self.graph.tests_served_by[actor]:
                self.impact.add(test, indirect)

    def has_reached(self, actor: Actor) -> bool:
        return (
            bool(self.impact.everything)
            or actor in self._reached
            or (actor.kind == "test" and actor.name in self.impact.reasons)
        )

    def _tests_named(self, path: str, name: str, reason: Reason) -> None:
        if path.endswith("__init__.py") and _SETS_UP_PACKAGE.fullmatch(name):
            for test, recording in self._evidence.tests.items():
                if recording.case.path.startswith(path.removesuffix("__init__.py")):
                    self.impact.add(test, reason)
        for test in self.graph.tests_by_path.get(path, ()):
            if name in ("pytestmark", re.split(r"::|\[", test)[1]):
                self.impact.needs_collection = True
                self.impact.add(test, reason)

    # From statements to their effects

    def state_built_by(
        self, functions: Iterable[Function], actors: set[Actor], cause: Cause
    ) -> None:
        if self._follows_state:
            stored = self._state.built_through(functions, actors)
            self.mark(stored, cause.then("a function that gets there stores a result"))

    def statement_affected(self, path: str, place: Place, cause: Cause) -> None:
        self.top_level_changed(path, cause)
        graph, statement = self.graph, place.statement
        if not self.is_new((path, statement)):
            return
        if statement.is_only_marked:  # for the other tests, collection shows what came of it
            reason = Reason("depends", f"its marks or parameters depend on {cause}", cause)
            among = tests_among(graph.opaque_tests)
            # The session runs the function that gives ids, as part of collection.
            self.reach_lines(
                path, statement.lines, place, reason, lambda a: a.kind != "session" and among(a)
            )
            return
        found = chain(
            top_level.consequences(graph, graph.old, path, place),
            top_level.of_calls_at_head(graph, path, place),
        )
        self.mark(top_level.without_reseeding(found, cause), cause, path)

    def mark(self, effects: Iterable[Effect], cause: Cause, imported: str = "") -> None:
        for effect in effects:
            if isinstance(effect, LibraryState):
                self._library_state(effect, cause, imported)
            elif isinstance(effect, IfRun):
                self._if_run(effect, cause, imported)
            elif self.is_new(effect):
                self._later(self._follow, effect, cause)

    def _if_run(self, step: IfRun, cause: Cause, imported: str) -> None:
        graph, effect = self.graph, step.effect
        if step.modules is graph.old:
            self.mark([effect] * ran_on_base(graph, step), cause, imported)
            return
        loaders = graph.loaders_of(step.module)
        # In a child process, or in a test, the import may take other ways than in collection.
        is_elsewhere = loaders - {_SESSION, FORMER}
        if is_elsewhere and isinstance(effect, LibraryState):
            self.mark([replace(effect, only_in_children=True)], cause, imported)
        elif is_elsewhere:
            loaders = set()
        if _SESSION not in loaders or not self._awaits_collection:
            self.mark([effect], cause, imported)
        elif self._collected:
            self.mark([effect] * self._collected.may_run(step), cause, imported)
        else:
            self._awaited.append((step, cause, imported))
            self.impact.needs_collection = self.impact.awaits_collection = True

    def _library_state(self, effect: LibraryState, cause: Cause, path: str) -> None:
        """It stays for the life of each process that imports `path`."""
        reason = Reason("depends", f"{cause} affects {effect.name} during an import", cause)
        is_new_test = path not in self.graph.old.outlines and is_test_code(path)
        if effect.only_in_children:
            for use in self._evidence.uses[path]:
                if use.how == "loaded" and use.actor.kind != "session":
                    self.reach(use.actor, reason)
            return
        if is_new_test and _COLLECTED.fullmatch(path):
            self.impact.if_collected.setdefault(path, reason)
        elif not path or path in self._evidence.snapshot.resident or is_new_test:
            self.impact.add_everything(reason)
            return
        for use in self._evidence.uses[path]:
            if use.how == "loaded":
                self.reach(use.actor, reason)

    def is_marked(self, key: object) -> bool:
        return key in self._marked

    def is_new(self, key: object) -> bool:
        is_new = key not in self._marked
        self._marked.add(key)
        return is_new

    def _later(self, step: Callable[..., None], *arguments: object) -> None:
        self._steps.append(partial(step, *arguments))


def tests_among(tests: Container[str]) -> Callable[[Actor], bool]:
    return lambda actor: actor.kind != "test" or actor.name in tests
