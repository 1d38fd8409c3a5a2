"""Where a change comes in, and which statements can see each kind of effect."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from fastci_action.evidence.model import FILE, Use, pickled_path
from fastci_action.select.classes import listing_subclasses
from fastci_action.select.effects import (
    Attribute,
    Effect,
    Entry,
    Instance,
    Member,
    Name,
    Refusal,
    SafeGlobals,
    Subclasses,
    Submodule,
)
from fastci_action.select.graph import Graph
from fastci_action.select.members import Members
from fastci_action.select.model import VARIABLE, Cause, Impact, Reason, fixture_path
from fastci_action.select.modules import Dotted
from fastci_action.select.reach import Reach

# In every call, so the evidence shows who made one, also through another library.
_READ_BY_TORCH_LOAD = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_READ_BY_PYTEST = re.compile(r"pytest_.*|collect_ignore.*")


class Flow(Reach):
    def __init__(
        self,
        graph: Graph,
        follows_state: bool = True,
        impact: Impact | None = None,
        is_trial: bool = False,
        awaits_collection: bool = False,
    ) -> None:
        super().__init__(graph, follows_state, impact or Impact(), awaits_collection)
        self._members = Members(self, partial(Flow, graph), is_trial)

    # Where a change comes in

    def named_in_text(self, path: str, cause: Cause) -> None:
        uses = [use for use in self._evidence.uses[path] if use.how == "opened"]
        step = cause.then(f"{path} names it")
        self.was_read(path, uses, Reason("depends", f"reads {path}, which leads to {cause}", step))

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

    # From effects to the statements that can see them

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
                self._members.instance(effect, cause)
            case Member(_, owner, name):
                self._members.member(effect, cause.then(f"{owner}.{name}"))
            case Refusal(_, owner, name):
                self._members.refusal(effect, cause.then(f"{owner}.{name}"))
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

    def _safe_globals(self, cause: Cause) -> None:
        reason = Reason("depends", f"depends on {cause}", cause)
        key = VARIABLE + _READ_BY_TORCH_LOAD
        if self._evidence.snapshot.is_of_format_1:
            self.impact.add_everything(reason)
        self.was_read(key, self._evidence.uses[key], reason)
        for word in ("get_safe_globals", "get_unsafe_globals_in_checkpoint"):
            self.word_changed(word, cause)
