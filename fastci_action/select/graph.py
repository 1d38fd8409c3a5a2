"""Look-ups over the evidence and the source, each built when it is first needed."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from fastci_action.evidence.model import AS_SCRIPT, Actor, Evidence, Use, package_path
from fastci_action.select.model import ALIVE, FETCHED, MISSED, REFUSED, ROOT, Revision
from fastci_action.select.modules import Modules, parts_of
from fastci_action.select.readers import Readers
from fastci_action.select.texts import Texts
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Place, Statement
from fastci_action.source.roles import is_test_code

_CALL_AND_CATCH = ("assertRaises", "assertRaisesRegex", "assert_raises", "raises")


class Graph:
    """One for each command: selection and shared state ask the same indexes."""

    def __init__(self, evidence: Evidence, revision: Revision) -> None:
        self.evidence, self.revision = evidence, revision
        self.old, self.new = Modules(revision.old), Modules(revision.new)
        self.texts = Texts(evidence, revision.read_text)
        self.is_library_module = revision.is_library_module

    @cached_property
    def readers(self) -> Readers:
        uses = self.evidence.uses
        roots = {each.removeprefix(ROOT) for each in uses if each.startswith(ROOT) and uses[each]}
        return Readers(self.old, self._was_inspected, self._was_fetched, roots, self.used_files)

    @cached_property
    def used_files(self) -> set[str]:
        """In a large project, most are not: the suite neither loads nor reads them."""
        return set(self.evidence.uses)

    def _was_inspected(self, path: str, function: Statement) -> bool:
        uses = self.evidence.uses[path]
        return any(use.how == "inspected" and use.lines & function.header_lines for use in uses)

    def _was_fetched(self, path: str, by: str) -> bool:
        """By `import_module`, itself or a package above it. Format 1 does not say."""
        fetches = (self.evidence.uses[f"{FETCHED}{by} {name}"] for name in parts_of(path))
        return self.evidence.snapshot.is_of_format_1 or any(fetches)

    @cached_property
    def tests_served_by(self) -> dict[Actor, list[str]]:
        tests = defaultdict(list)
        for test, recording in self.evidence.tests.items():
            for actor in recording.shared:
                tests[actor].append(test)
        return tests

    @cached_property
    def tests_by_path(self) -> dict[str, list[str]]:
        tests = defaultdict(list)
        for test, recording in self.evidence.tests.items():
            if "::" in test:
                tests[recording.case.path].append(test)
        return tests

    @cached_property
    def resident_tests(self) -> list[str]:
        """The files of tests and their helpers that pytest's process imports."""
        return [p for p in self.evidence.snapshot.resident if p.endswith(".py") and is_test_code(p)]

    @cached_property
    def hypothesis_tests(self) -> set[Actor]:
        """Those of Hypothesis, which draws other examples each time."""
        found: set[Actor] = set()
        for path in self.tests_by_path if self.evidence.uses[package_path("hypothesis")] else ():
            for place in self.old.outlines[path].functions.values() if path.endswith(".py") else ():
                if any(each.endswith("given") for each in place.statement.decorators):
                    uses = self.uses_of(path, place.statement.lines, place)
                    found.update(use.actor for use in uses if use.actor.kind == "test")
        return found

    @cached_property
    def opaque_tests(self) -> set[str]:
        return {test for test, each in self.evidence.tests.items() if not each.case.is_spelled_out}

    @cached_property
    def refused(self) -> set[Actor]:
        """Those that may have made a call that ended in a `TypeError` for its arguments.

        The recorder sees none that a library both makes and catches, as `assertRaises` can.
        """
        found = {use.actor for use in self.evidence.uses[REFUSED]}
        for word in _CALL_AND_CATCH:
            for path, place in (*self.readers.of_attribute(word), *self.readers.of_word(word)):
                if not place.statement.blocks:
                    uses = self.uses_of(path, place.statement.lines, place)
                    found.update(use.actor for use in uses)
        return found

    def uses_of(self, path: str, lines: Lines, place: Place) -> list[Use]:
        """Of `lines`, which are at `place`."""
        uses = self.evidence.uses[path]
        return [use for use in uses if use.lines & lines and not _only_defines(use, path, place)]

    def was_looked_up(self, path: str) -> bool:
        """Whether it was there to find, or an import asked in vain for it or for its package."""
        parts, uses = parts_of(path), self.evidence.uses
        if path in self.old.outlines or any(uses[MISSED + name] for name in parts):
            return True
        # It may hide another of its name, or be the first file of a package that was missed.
        known = {each[:n] for each in map(parts_of, self.old.outlines) for n in range(len(each))}
        if parts in known:  # a folder of modules gets an `__init__.py`
            return True
        names = {name for n, name in enumerate(parts, 1) if parts[:n] not in known}
        return any(name in sys.stdlib_module_names or uses[package_path(name)] for name in names)

    def may_be_collected(self, path: str) -> bool:
        """Whether pytest's collection imports it, or may now."""
        if path not in self.old.outlines or path not in self.new.outlines or is_test_code(path):
            return True
        uses = self.evidence.uses[path]
        loaders = (use for use in uses if use.how == "loaded" or use.lines & AS_SCRIPT)
        return any(use.actor.kind in ("session", "former", "import") for use in loaders)

    def edits_what_is_collected(self) -> bool:
        diffs = self.revision.diffs.items()
        edited = (path for path, diff in diffs if any(e.place.runs_at_import for e in diff.edits))
        return any(map(self.may_be_collected, edited))

    def loaders_of(self, path: str) -> set[Actor]:
        return {use.actor for use in self.evidence.uses[path] if use.how == "loaded"}

    def ran_at_import(self, path: str, place: Place) -> bool:
        lines = (place.owner or place.statement).lines
        return any(use.lines & lines for use in self.evidence.uses[path] if use.how == "ran")

    def creators_of(self, path: str, owner: Statement) -> set[Actor]:
        """Those that made an instance of a class, or a closure of a function, for later tests."""
        creators = {use.actor for use in self.uses_of(path, owner.lines, Place(owner))}
        if owner.kind == "class" and all(each.name != "__init__" for each in owner.blocks[0]):
            creators.update(self._callers_of_class(path, owner.name, set()))  # they run none of it
        uses = self.evidence.uses
        if owner.kind == "class" and uses[ALIVE] and not uses[ALIVE + owner.name]:
            creators = {actor for actor in creators if not self._is_only_in_collection(actor)}
        return {actor for actor in creators if actor.kind not in ("test", "former")}

    def _is_only_in_collection(self, actor: Actor) -> bool:
        """After it, the session only runs finalizers, as garbage is collected between tests."""
        loaders = self.loaders_of(actor.name) if actor.kind == "import" else {actor}
        return loaders == {Actor("session")}

    def _callers_of_class(self, path: str, name: str, seen: set[Statement]) -> Iterator[Actor]:
        for file, place in self.readers.of_name(path, name):
            statement = place.statement
            if statement.kind == "class" and statement not in seen:
                seen.add(statement)
                yield from self._callers_of_class(file, statement.name, seen)
            elif any(name in call.split(".") for call in statement.calls):
                yield from (use.actor for use in self.uses_of(file, statement.header_lines, place))
                if place.runs_at_import:
                    yield Actor("import", file, statement.first)


def _only_defines(use: Use, path: str, place: Place) -> bool:
    """Importing a module runs its `def` lines and class bodies, which is no call of them."""
    actor = use.actor
    if use.how != "ran" or actor.kind != "import" or actor.name != path:
        return False
    if not actor.line:
        return True
    is_own_definition = (place.owner or place.statement).lines >> actor.line & 1
    is_header = not place.function or place.function.header_lines & place.statement.lines
    return bool(is_own_definition and is_header)
