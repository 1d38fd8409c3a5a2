"""Follows a change from the code that it edits to the tests that can notice.

Three kinds of thing are marked, each at most once, until nothing new is found: lines, which reach
the actors that ran them; top-level statements, which reach what they bind or write; and names,
which reach the statements that read them.
"""

import re
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from fastci_action.evidence.model import FILE, FORMER, Actor, Function, Use, pickled_path
from fastci_action.select import top_level
from fastci_action.select.classes import listing_subclasses
from fastci_action.select.effects import (
    Attribute,
    Effect,
    Entry,
    IfRun,
    Instance,
    LibraryState,
    Member,
    Name,
    Refusal,
    SafeGlobals,
    Subclasses,
    Submodule,
)
from fastci_action.select.graph import Graph
from fastci_action.select.import_runs import Collected, ran_on_base
from fastci_action.select.model import VARIABLE, Cause, Impact, Reason, fixture_path
from fastci_action.select.modules import Dotted
from fastci_action.select.readers import Found
from fastci_action.select.side_effects import SideEffects
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Place
from fastci_action.source.roles import is_test_code

_COLLECTED = re.compile(r"(.*/)?test_[^/]*|.*_test\.py")
_SETS_UP_PACKAGE = re.compile(r"(setup|teardown)_module|(setUp|tearDown)Module")
_SESSION = Actor("session")
_MOST_TRIALS = 16  # each is a selection of its own
# In every call, so the evidence shows who made one, also through another library.
_READ_BY_TORCH_LOAD = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_READ_BY_PYTEST = re.compile(r"pytest_.*|collect_ignore.*")


class Flow:
    def __init__(
        self,
        graph: Graph,
        follows_state: bool = True,
        impact: Impact | None = None,
        is_trial: bool = False,
        awaits_collection: bool = False,
    ) -> None:
        self.impact = impact or Impact()
        self.graph, self._evidence = graph, graph.evidence
        self._state, self._follows_state = SideEffects(graph), follows_state
        self._marked: set[object] = set()
        self._steps: deque[Callable[[], None]] = deque()
        self._holders: dict[frozenset[Actor], Container[str]] = {}
        self._users: dict[Name, Flow] = {}
        self._reached: set[Actor] = set()
        self._is_trial, self._awaits_collection = is_trial, awaits_collection
        self._collected: Collected | None = None
        self._awaited: list[tuple[IfRun, Cause, str]] = []

    def finish(self) -> Impact:
        while self._steps and not self.impact.everything:
            self._steps.popleft()()
        return self.impact

    def resume(self, collected: Collected) -> None:
        self._collected, awaited, self._awaited = collected, self._awaited, []
        for each in awaited:
            self._if_run(*each)

    # Where a change comes in

    def named_in_text(self, path: str, cause: Cause) -> None:
        uses = [use for use in self._evidence.uses[path] if use.how == "opened"]
        step = cause.then(f"{path} names it")
        self.was_read(path, uses, Reason("depends", f"reads {path}, which leads to {cause}", step))

    def top_level_changed(self, path: str, cause: Cause) -> None:
        if path not in self.impact.imports_at_risk:
            self.impact.imports_at_risk[path] = cause
            self.impact.needs_collection |= self.graph.may_be_collected(path)

    def module_added_or_removed(self, path: str) -> None:
        readers = self.graph.readers.of_module(path, self.graph.was_looked_up(path))
        self.reach_readers(readers, Cause(path, path), breaks_imports=True)
        self.import_may_fail(path, Cause(path, path))

    def import_may_fail(self, path: str, cause: Cause) -> None:
        """Behind a `try`, that shows only in what the handler does instead."""
        for file, guard in self.graph.readers.guards_of(path):
            self.reach_readers([(file, guard)], cause)
            step = cause.then(f"{file}:{guard.statement.first} guards its import")
            reason = Reason("depends", f"depends on {cause}", step)
            self.reach_lines(file, guard.statement.header_lines, guard, reason)

    def variable_changed(self, name: str, uses: Iterable[Use] | None = None) -> None:
        cause, key = Cause(f"${name}", f"${name}"), VARIABLE + name
        if name != "_":  # the shell's, which is also in many a string
            self.reach_readers(self.graph.readers.of_string(name), cause)
        if uses is None:
            uses = [use for use in self._evidence.uses[key] if use.how in ("opened", "probed")]
        self.was_read(key, uses, Reason("depends", f"reads {cause}", cause))

    def was_read(self, path: str, uses: Iterable[Use], reason: Reason) -> None:
        """Reaches its readers, and what they may have kept of it."""
        assert reason.cause
        readers = [reader for line, reader in self._evidence.calls[path] if line == FILE]
        for use in uses:
            self.reach(use.actor, reason)
            self.state_built_by(readers, {use.actor}, reason.cause)

    def reach_processes(self, path: str, reason: Reason) -> None:
        """All tests in the processes that loaded it."""
        if path in self._evidence.snapshot.resident:
            self.impact.add_everything(replace(reason, text=f"pytest's process {reason.text}"))
        for use in self._evidence.uses[path]:
            if use.how == "loaded":
                self.reach(use.actor, reason)

    def state_changed(self, path: str, name: str) -> None:
        """Of a module's name, or of a class's attribute as in `Trainer.count`."""
        owner, _, attribute = name.partition(".")
        effects: list[Effect] = [Name(path, owner), *[Attribute(attribute)] * bool(attribute)]
        self.mark(effects, Cause(name, path))

    def word_changed(self, word: str, cause: Cause) -> None:
        self.reach_readers(self.graph.readers.of_word(word), cause)
        self.mark([Attribute(word)], cause)

    # From lines to actors, and from actors to tests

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
            among = _tests_among(graph.opaque_tests)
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

    # From effects to the statements that can see them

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

    def _follow(self, effect: Effect, cause: Cause) -> None:
        match effect:
            case Attribute(name):
                step = cause.then(f"the attribute {name}")
                self.reach_readers(self.graph.readers.of_attribute(name), step)
            case Name(path, name):
                self._name(effect, cause.then(f"{name} in {path}"))
            case Entry(path, function):
                self.reach_readers(((path, each) for each in function.inside), cause)
            case Instance():
                self._instance(effect, cause)
            case Member(_, owner, name):
                self._member(effect, cause.then(f"{owner}.{name}"))
            case Refusal(_, owner, name):
                self._refusal(effect, cause.then(f"{owner}.{name}"))
            case SafeGlobals():
                self._safe_globals(cause.then("the classes that torch.load accepts"))
            case Subclasses(ancestors):
                step = cause.then("the list of subclasses")
                self.reach_readers(listing_subclasses(self.graph, ancestors), step)
            case Submodule(submodule):
                step = cause.then(f"{'.'.join(submodule)} may no longer be loaded")
                self.reach_readers(self.graph.readers.of_submodule(submodule), step)

    def _name(self, effect: Name, cause: Cause) -> None:
        path, name = effect.path, effect.name
        reason = Reason("depends", f"depends on {cause}", cause)
        old, new = self.graph.old.outlines.get(path), self.graph.new.outlines.get(path)
        self._tests_named(path, name, reason)
        if _READ_BY_PYTEST.fullmatch(name):
            self.impact.add_everything(Reason("depends", f"pytest reads {name} in {path}", cause))
        if name == "__getattr__" and not (
            old and new and name in {*old.bindings} & {*new.bindings}
        ):
            self.module_added_or_removed(path)  # it answers for every name that is missing
        aliases: set[tuple[str, Dotted]] = set()
        readers = list(self.graph.readers.of_name(path, name, aliases))
        for module, alias in sorted(aliases):
            for text in self.graph.texts.naming(module, alias[0]) if len(alias) == 1 else ():
                self.named_in_text(text, cause)
        if not effect.is_passed_on:
            inside = ((file, place) for file, place in readers if not place.runs_at_import)
            self.reach_readers((each for each in inside if each[1].statement.mentions(name)), cause)
            return
        for place in old.bindings.get(name, ()) if old else ():
            if place.statement.kind in ("def", "class"):  # a library may call it, unnamed
                self.reach_lines(path, place.statement.lines, place, reason)
        if name == "__all__" and old and new:
            self.mark([Name(path, each) for each in old.exports ^ new.exports], cause)
        uses = self._evidence.uses
        for use in (*uses[pickled_path(name)], *uses[fixture_path(name)]):
            self.reach(use.actor, reason)
        self.reach_readers(readers, cause, breaks_imports=not new or name not in new.bindings)

    def _member(self, effect: Member, cause: Cause) -> None:
        """A call that did not get in, or a look at all attributes, needs the class at hand."""
        readers, name, owner = self.graph.readers, effect.name, Name(effect.path, effect.owner)
        named = readers.of_attribute(name)
        for path, place in named:
            is_in_string = name not in place.statement.attributes
            if is_in_string or (effect.is_listed and name not in place.statement.only_called):
                self.reach_readers([(path, place)], cause)
        if not (users := self._users_of(owner, cause)):
            self.mark([owner], cause)
            return
        self.reach_readers(readers.passing_to_library(effect.path, effect.owner), cause)
        for path, place in (*named, *readers.reflective):
            statement = place.statement
            is_marked = users.impact.everything or (path, statement) in users._marked
            if place.runs_at_import and is_marked:
                self.reach_readers([(path, place)], cause)
            else:
                step = cause.then(f"{path}:{statement.first} reads it")
                reason = Reason("depends", f"depends on {cause}", step)
                self.reach_lines(path, statement.reading_lines, place, reason, users._has_reached)

    def _refusal(self, effect: Refusal, cause: Cause) -> None:
        readers, refused = self.graph.readers, self.graph.refused
        self.reach_readers(readers.passing_to_library(effect.path, effect.owner), cause)
        for path, place in (*readers.of_attribute(effect.name), *readers.reflective):
            step = cause.then(f"{path}:{place.statement.first} may call it in vain")
            reason = Reason("depends", f"depends on {cause}", step)
            lines = place.statement.reading_lines
            self.reach_lines(path, lines, place, reason, refused.__contains__)

    def _users_of(self, name: Name, cause: Cause) -> "Flow | None":
        """What any change to it would reach, unless it does not pay to find that out."""
        if name not in self._users:
            if self._is_trial or name in self._marked or len(self._users) == _MOST_TRIALS:
                return None
            self._users[name] = Flow(self.graph, is_trial=True)
            self._users[name].mark([name], cause)
            self._users[name].finish()
        return self._users[name]

    def _has_reached(self, actor: Actor) -> bool:
        return (
            bool(self.impact.everything)
            or actor in self._reached
            or (actor.kind == "test" and actor.name in self.impact.reasons)
        )

    def _safe_globals(self, cause: Cause) -> None:
        reason = Reason("depends", f"depends on {cause}", cause)
        key = VARIABLE + _READ_BY_TORCH_LOAD
        if self._evidence.snapshot.is_of_format_1:
            self.impact.add_everything(reason)
        self.was_read(key, self._evidence.uses[key], reason)
        for word in ("get_safe_globals", "get_unsafe_globals_in_checkpoint"):
            self.word_changed(word, cause)

    def _instance(self, effect: Instance, cause: Cause) -> None:
        """Only an object that outlives a test can carry state, among the tests that hold it."""
        creators = frozenset(self.graph.creators_of(effect.path, effect.owner))
        is_common = len(creators) > _MOST_TRIALS
        for makers in [creators] if is_common else [frozenset([each]) for each in creators]:
            holders = self._tests_holding(makers, cause)
            is_written = any(each.kind != "test" or each.name in holders for each in effect.writers)
            if is_written and self.is_new((makers, effect.attribute)):
                step = cause.then(
                    f"the attribute {effect.attribute} of a shared {effect.owner.name}"
                )
                reason = Reason("depends", f"depends on {cause}", step)
                for path, place in self.graph.readers.of_attribute(effect.attribute):
                    self.reach_lines(
                        path, place.statement.header_lines, place, reason, _tests_among(holders)
                    )

    def _tests_holding(self, creators: frozenset[Actor], cause: Cause) -> Container[str]:
        if creators not in self._holders:
            trial = Flow(self.graph, follows_state=False)
            for creator in creators:
                trial.reach(creator, Reason("depends", "", cause))
            found = trial.finish()
            self._holders[creators] = self._evidence.tests if found.everything else found.reasons
        return self._holders[creators]

    def _tests_named(self, path: str, name: str, reason: Reason) -> None:
        if path.endswith("__init__.py") and _SETS_UP_PACKAGE.fullmatch(name):
            for test, recording in self._evidence.tests.items():
                if recording.case.path.startswith(path.removesuffix("__init__.py")):
                    self.impact.add(test, reason)
        for test in self.graph.tests_by_path.get(path, ()):
            if name in ("pytestmark", re.split(r"::|\[", test)[1]):
                self.impact.needs_collection = True
                self.impact.add(test, reason)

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

    def is_new(self, key: object) -> bool:
        is_new = key not in self._marked
        self._marked.add(key)
        return is_new

    def _later(self, step: Callable[..., None], *arguments: object) -> None:
        self._steps.append(partial(step, *arguments))


def _tests_among(tests: Container[str]) -> Callable[[Actor], bool]:
    return lambda actor: actor.kind != "test" or actor.name in tests
