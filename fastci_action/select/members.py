"""Who can notice a change to a method or an attribute: only those that have its object at hand."""

from collections.abc import Callable, Container

from fastci_action.evidence.model import Actor
from fastci_action.select.effects import Instance, Member, Name, Refusal
from fastci_action.select.model import Cause, Reason
from fastci_action.select.reach import Reach, tests_among

_MOST_TRIALS = 16  # each is a selection of its own


class Members:
    def __init__(self, reach: Reach, new_flow: Callable[..., Reach], is_trial: bool) -> None:
        """`new_flow` begins a trial, which finds out who has an object or a class."""
        self._reach, self._graph = reach, reach.graph
        self._new_flow, self._is_trial = new_flow, is_trial
        self._holders: dict[frozenset[Actor], Container[str]] = {}
        self._users: dict[Name, Reach] = {}

    def member(self, effect: Member, cause: Cause) -> None:
        """A call that did not get in, or a look at all attributes, needs the class at hand."""
        readers, name, owner = self._graph.readers, effect.name, Name(effect.path, effect.owner)
        named = readers.of_attribute(name)
        for path, place in named:
            is_in_string = name not in place.statement.attributes
            if is_in_string or (effect.is_listed and name not in place.statement.only_called):
                self._reach.reach_readers([(path, place)], cause)
        if not (users := self._users_of(owner, cause)):
            self._reach.mark([owner], cause)
            return
        self._reach.reach_readers(readers.passing_to_library(effect.path, effect.owner), cause)
        for path, place in (*named, *readers.reflective):
            statement = place.statement
            is_marked = users.impact.everything or users.is_marked((path, statement))
            if place.runs_at_import and is_marked:
                self._reach.reach_readers([(path, place)], cause)
            else:
                step = cause.then(f"{path}:{statement.first} reads it")
                reason = Reason("depends", f"depends on {cause}", step)
                self._reach.reach_lines(
                    path, statement.reading_lines, place, reason, users.has_reached
                )

    def refusal(self, effect: Refusal, cause: Cause) -> None:
        readers, refused = self._graph.readers, self._graph.refused
        self._reach.reach_readers(readers.passing_to_library(effect.path, effect.owner), cause)
        for path, place in (*readers.of_attribute(effect.name), *readers.reflective):
            step = cause.then(f"{path}:{place.statement.first} may call it in vain")
            reason = Reason("depends", f"depends on {cause}", step)
            lines = place.statement.reading_lines
            self._reach.reach_lines(path, lines, place, reason, refused.__contains__)

    def instance(self, effect: Instance, cause: Cause) -> None:
        """Only an object that outlives a test can carry state, among the tests that hold it."""
        creators = frozenset(self._graph.creators_of(effect.path, effect.owner))
        is_common = len(creators) > _MOST_TRIALS
        for makers in [creators] if is_common else [frozenset([each]) for each in creators]:
            holders = self._tests_holding(makers, cause)
            is_written = any(each.kind != "test" or each.name in holders for each in effect.writers)
            if is_written and self._reach.is_new((makers, effect.attribute)):
                step = cause.then(
                    f"the attribute {effect.attribute} of a shared {effect.owner.name}"
                )
                reason = Reason("depends", f"depends on {cause}", step)
                for path, place in self._graph.readers.of_attribute(effect.attribute):
                    self._reach.reach_lines(
                        path, place.statement.header_lines, place, reason, tests_among(holders)
                    )

    def _users_of(self, name: Name, cause: Cause) -> Reach | None:
        """What any change to it would reach, unless it does not pay to find that out."""
        if name not in self._users:
            if self._is_trial or self._reach.is_marked(name) or len(self._users) == _MOST_TRIALS:
                return None
            self._users[name] = self._new_flow(is_trial=True)
            self._users[name].mark([name], cause)
            self._users[name].finish()
        return self._users[name]

    def _tests_holding(self, creators: frozenset[Actor], cause: Cause) -> Container[str]:
        if creators not in self._holders:
            trial = self._new_flow(follows_state=False)
            for creator in creators:
                trial.reach(creator, Reason("depends", "", cause))
            found = trial.finish()
            self._holders[creators] = (
                self._graph.evidence.tests if found.everything else found.reasons
            )
        return self._holders[creators]
