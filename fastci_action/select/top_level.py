"""What may differ when a statement that runs at import is added, removed or affected."""

import re
from collections.abc import Iterable, Iterator

from fastci_action.select.classes import member_of, of_new_ancestors, subclasses_with
from fastci_action.select.effects import (
    Attribute,
    Effect,
    IfRun,
    Name,
    Refusal,
    effects_at_import,
    library_state_in,
)
from fastci_action.select.graph import Graph
from fastci_action.select.imports import of_import
from fastci_action.select.model import Cause
from fastci_action.select.modules import Modules
from fastci_action.source.outline import Place

_SEEDS = re.compile(r"seed|set_?(rng_)?state", re.IGNORECASE)


def consequences(graph: Graph, modules: Modules, path: str, place: Place) -> Iterator[Effect]:
    """`modules` is the version that `place` is in."""
    statement, owner = place.statement, place.owner
    if statement.kind == "main":
        return
    for each in place.walk(enter_functions=False):
        yield from effects_at_import(modules, path, each)
        if not each.owner:
            yield from (Name(path, name) for name in each.statement.binds)
        if each.statement.kind == "import":
            yield from of_import(graph, modules, path, each)
    if statement.kind == "class" and (owner or modules is graph.new):
        yield subclasses_with(modules, path, statement)
    elif statement.kind == "class":
        yield from of_new_ancestors(graph, path, statement)
    if not owner or statement.is_inert:
        return
    is_private = statement.name[:1] == "_" != statement.name[1:2] and not owner.reads
    is_private &= not any("*" in each.attributes for each in owner.walk())  # as a visitor's
    if statement.kind == "def" and (
        statement.name.startswith("test") or (is_private and not statement.decorators)
    ):
        yield Attribute(statement.name)
    else:  # a library may look it up, so whoever has the class can notice
        yield Name(path, owner.name)
        yield from effects_at_import(modules, path, Place(owner))  # such as being registered
        # `__subclasses__` gives the class to those that do not name it.
        if statement.kind != "def" or (statement.is_special and modules is graph.new):
            yield subclasses_with(modules, path, owner)
        else:
            yield member_of(graph, modules, path, place, statement.name)


def of_calls_at_head(graph: Graph, path: str, place: Place) -> Iterator[Effect]:
    """For a statement that is not edited. It may now take other ways, through other code."""
    diff = graph.revision.diffs.get(path)
    kept = (new for old, new in diff.kept if old is place.statement) if diff else [place.statement]
    for statement in kept:
        effects = consequences(graph, graph.new, path, Place(statement, place.parents))
        yield from (each for each in effects if isinstance(each, IfRun))


def of_signature(graph: Graph, modules: Modules, path: str, place: Place) -> Iterator[Effect]:
    """For a function with other parameters or defaults, and the same decorators.

    Whoever ran it or read its signature is known from the evidence. That leaves calls that failed
    before they got in, and those are where it is named, not wherever a table passes it on.
    """
    name, owner = place.statement.name, place.owner
    if owner and not name.startswith("__"):
        if place.statement.is_lazy or graph.evidence.snapshot.is_of_format_1:
            yield member_of(graph, modules, path, place, name)
        else:
            yield Refusal(path, owner.name, name)
    else:
        yield Name(path, owner.name if owner else name, is_passed_on=False)
    yield from map(
        Attribute,
        ("__annotations__", "__code__", "__defaults__", "__kwdefaults__", "get_type_hints"),
    )


def without_reseeding(effects: Iterable[Effect], cause: Cause) -> Iterable[Effect]:
    """A call that seeds or restores a random state does as before, unless that was edited."""
    edited = cause.edit.new_statements if cause.edit else ()
    if not edited or any(_SEEDS.search(" ".join(s.names + s.attributes)) for s in edited):
        return effects
    states = ((each, library_state_in(each)) for each in effects)
    return (each for each, state in states if not (state and _SEEDS.search(state.name)))
