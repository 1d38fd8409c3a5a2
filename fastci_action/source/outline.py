"""A module as the analyser (`injected/_fastci/analysis/outline.py`) describes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Literal

from msgspec import Struct

from fastci_action.source.lines import Lines, span


class Statement(Struct, frozen=True, eq=False):
    """One statement. Apart from `blocks` and `last`, all is about its header alone.

    Kinds: `main` is `if __name__ == "__main__"`; `expression` is there only for its effect;
    `silent` compiles to nothing, so no tracer sees it run.
    """

    kind: Literal["def", "class", "import", "main", "try", "expression", "silent", "other"]
    # The first and last line of each part that coverage.py counts as a statement: the statement
    # itself or its header, and each decorator, `except` and `case`.
    starts: tuple[tuple[int, int], ...]
    last: int
    fingerprint: str
    name: str = ""  # that a def, class or import binds
    doc: str = ""  # the fingerprint of its docstring
    blocks: tuple[tuple[Statement, ...], ...] = ()
    decorators: tuple[str, ...] = ()
    decoration: str = ""  # the fingerprint of the decorators, with their arguments
    outermost_call: str = ""  # of an expression: the others are made for their results
    has_defaults: bool = False
    is_lazy: bool = False  # a call of it runs none of its lines: it is a generator or a coroutine
    target: str = ""  # what an import binds its name to: `a` in `import a.b`
    loads: str = ""  # what it loads to that end: `a.b`
    binds: tuple[str, ...] = ()  # in a module or a class
    # Dotted names that start at a global. `writes` may also start at `self` or `cls`, or be "^"
    # for a variable of an enclosing function or a mutable default. `self.a.[]` mutates `a`,
    # and "@" an argument. A write through a local alias is one to what it stands for.
    reads: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # in a plain function's annotations
    calls: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    # Read from any object; "*" if one is looked up by a variable name.
    attributes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # local ones, keywords and one-word strings too
    only_called: tuple[str, ...] = ()  # of those two, the ones that it takes no other way
    dynamic: tuple[str, ...] = ()  # dotted names in strings; "." is its own module, "*" any
    strings: tuple[str, ...] = ()  # the parts of paths, and the dotted words in any string
    makes_object: bool = False  # it assigns a list, a dict, a set or the result of a call
    is_choice: bool = False  # an `if` or a `while`, which may pass over its first block
    has_sides: bool = False  # a conditional expression, an `and` or an `or`
    integers: tuple[int, ...] = ()  # its literals
    has_limit: bool = False  # compares amounts, or holds an integer that may be a size
    has_set: bool = False  # whose order may show

    @property
    def first(self) -> int:
        return self.starts[0][0]

    @property
    def is_plain(self) -> bool:
        return set(self.decorators) <= {"classmethod", "property", "staticmethod"}

    @property
    def is_inert(self) -> bool:
        """Such as `pass` or `...`."""
        is_bare = not (self.names or self.attributes or self.blocks or self.binds)
        return self.kind in ("other", "silent") and is_bare

    @property
    def is_special(self) -> bool:
        return self.name.startswith("__") and self.name.endswith("__")

    @property
    def is_only_marked(self) -> bool:
        """Whether all that its header computes goes into pytest's marks."""
        marks = [name.startswith("pytest.mark.") for name in self.decorators]
        return self.kind == "def" and bool(marks) and all(marks) and not self.has_defaults

    @property
    def lines(self) -> Lines:
        return span(self.first, self.last)

    @property
    def header_lines(self) -> Lines:
        return reduce(or_, (span(*part) for part in self.starts))

    @property
    def reading_lines(self) -> Lines:
        """Whoever depends on what its header reads has run one of these."""
        if self.kind == "try":  # an `except` is looked at only once something is raised
            return self.header_lines & ~span(*self.starts[0])
        return self.lines if self.kind == "def" else self.header_lines

    def mentions(self, word: str) -> bool:
        return word in self.names or word in self.attributes

    def walk(self) -> Iterator[Statement]:
        yield self
        for block in self.blocks:
            for statement in block:
                yield from statement.walk()


class Place(Struct, frozen=True):
    """A statement, with those that it is nested in, outermost first."""

    statement: Statement
    parents: tuple[Statement, ...] = ()

    @property
    def function(self) -> Statement | None:
        """The innermost one that it runs in. None if it runs as the module is imported."""
        return next((each for each in reversed(self.parents) if each.kind == "def"), None)

    @property
    def owner(self) -> Statement | None:
        """The outermost class or function around it."""
        return next((each for each in self.parents if each.kind in ("def", "class")), None)

    @property
    def runs_at_import(self) -> bool:
        return not any(each.kind in ("def", "main") for each in self.parents)

    @property
    def is_only_for_types(self) -> bool:
        guards = (("TYPE_CHECKING",), ("typing.TYPE_CHECKING",))
        inside = (*self.parents, self.statement)[1:]
        pairs = zip(self.parents, inside, strict=True)
        return any(p.is_choice and p.reads in guards and s in p.blocks[0] for p, s in pairs)

    @property
    def name(self) -> str:
        """What a person would call the code that it is, or is part of."""
        path = [
            each.name for each in (*self.parents, self.statement) if each.kind in ("def", "class")
        ]
        return ".".join(path or self.statement.binds[:1])

    @property
    def inside(self) -> list[Place]:
        """The statements of its blocks."""
        parents = (*self.parents, self.statement)
        return [Place(each, parents) for block in self.statement.blocks for each in block]

    def walk(self, enter_functions: bool = True) -> Iterator[Place]:
        yield self
        if enter_functions or self.statement.kind not in ("def", "main"):
            parents = (*self.parents, self.statement)
            for block in self.statement.blocks:
                for statement in block:
                    yield from Place(statement, parents).walk(enter_functions)


class Outline(Struct, dict=True):
    body: tuple[Statement, ...] = ()
    doc: str = ""
    error: str = ""  # why the file does not parse

    @cached_property
    def places(self) -> Sequence[Place]:
        return [place for statement in self.body for place in Place(statement).walk()]

    @cached_property
    def functions(self) -> dict[int, Place]:
        """By first line."""
        return {each.statement.first: each for each in self.places if each.statement.kind == "def"}

    @cached_property
    def top_level(self) -> Sequence[Place]:
        """The statements that run as the module is imported, those of class bodies too."""
        return [place for each in self.body for place in Place(each).walk(enter_functions=False)]

    @cached_property
    def bindings(self) -> dict[str, list[Place]]:
        """The statements that bind each of the module's names. A star import binds "*"."""
        table: dict[str, list[Place]] = {}
        for place in self.top_level:
            for name in () if place.owner else place.statement.binds:
                table.setdefault(name, []).append(place)
        return table

    @cached_property
    def users(self) -> dict[str, list[Place]]:
        """The statements that read each global name."""
        table: dict[str, list[Place]] = {}
        for place in self.places:
            for read in place.statement.reads:
                table.setdefault(read.partition(".")[0], []).append(place)
        return table

    @cached_property
    def exports(self) -> set[str]:
        """What `from module import *` takes, or a few names more."""
        listed = self.bindings.get("__all__")
        if not listed:
            return {name for name in self.bindings if not name.startswith("_")}
        return {name for place in listed for name in place.statement.names}

    def top_level_at(self, line: int) -> Place | None:
        outside_classes = (place for place in reversed(self.top_level) if not place.owner)
        return next((place for place in outside_classes if place.statement.lines >> line & 1), None)
