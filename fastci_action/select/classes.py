"""The project's hierarchy of classes."""

from collections.abc import Iterator

from fastci_action.select.effects import Attribute, Effect, Member, Subclasses
from fastci_action.select.graph import Graph
from fastci_action.select.modules import Modules
from fastci_action.select.readers import Found
from fastci_action.source.outline import Place, Statement

Class = tuple[str, Statement]
# As bases, these look no method up by its name.
_INERT = {"ABC", "Generic", "Protocol", "object"}


def ancestors_of(modules: Modules, path: str, definition: Statement) -> list[Class]:
    """Itself first. A base that is computed is there as the statement that computes it."""
    found = [(path, definition)]
    for file, each in found:
        for read in each.reads if each.kind == "class" else ():
            bases = modules.definitions(file, tuple(read.split(".")))
            found += {(base.path, base.place.statement) for base in bases}.difference(found)
    return found


def family_of(graph: Graph, path: str, definition: Statement) -> set[Class]:
    """The classes whose methods an instance of it may have."""
    descendants = [(path, definition)]
    for file, each in descendants:
        readers = graph.readers.of_name(file, each.name)
        found = {(f, place.statement) for f, place in readers if place.statement.kind == "class"}
        descendants += found.difference(descendants)
    return {each for member in descendants for each in ancestors_of(graph.old, *member)}


def has_library_base(graph: Graph, path: str, definition: Statement) -> bool:
    """Or a decorator, a metaclass or a base that is computed, anywhere in its family."""
    return any(
        _is_opaque(member)
        or not all(
            read.rpartition(".")[2] in _INERT or graph.old.definitions(file, (*read.split("."),))
            for read in member.reads
        )
        for file, member in family_of(graph, path, definition)
    )


def subclasses_with(modules: Modules, path: str, definition: Statement) -> Subclasses:
    """The lists that it is in."""
    ancestors = (each for _, each in ancestors_of(modules, path, definition))
    return Subclasses(frozenset(each.name if each.kind == "class" else "" for each in ancestors))


def member_of(graph: Graph, modules: Modules, path: str, method: Place, name: str) -> Effect:
    """Of the class that defines `method`. If that is nested, any attribute of the name."""
    owner = method.owner
    if not owner or owner.kind != "class" or method.parents != (owner,):
        return Attribute(name)
    ancestors = subclasses_with(modules, path, owner).ancestors
    return Member(path, owner.name, name, is_listed=any(listing_subclasses(graph, ancestors)))


def of_new_ancestors(graph: Graph, path: str, definition: Statement) -> Iterator[Subclasses]:
    """The lists that a recorded class may have left or joined."""
    outline = graph.new.outlines.get(path)
    now = [each.statement for each in outline.bindings.get(definition.name, ())] if outline else []
    before = _lineage(graph.old, path, definition)
    if not before or [before] != [_lineage(graph.new, path, each) for each in now]:
        yield subclasses_with(graph.old, path, definition)
        yield from (subclasses_with(graph.new, path, each) for each in now)


def listing_subclasses(graph: Graph, ancestors: frozenset[str]) -> Iterator[Found]:
    """The calls of `__subclasses__` that may list a class with ancestors of these names.

    A function that names the classes to start from is taken to go down from those alone.
    """
    for path, place in graph.readers.of_attribute("__subclasses__"):
        around = place.function.walk() if place.function else [place.statement]
        chains = (read.split(".") for each in around for read in each.reads)
        roots = [
            graph.old.definitions(path, tuple(chain[:-1]))
            for chain in chains
            if chain[-1] == "__subclasses__"
        ]
        found = [each.place.statement for root in roots for each in root]
        is_known = roots and all(roots) and all(each.kind == "class" for each in found)
        if not is_known or "" in ancestors or any(each.name in ancestors for each in found):
            yield path, place


def _is_opaque(statement: Statement) -> bool:
    return statement.kind != "class" or bool(statement.calls) or "metaclass" in statement.names


def _lineage(modules: Modules, path: str, definition: Statement) -> set[tuple[str, str]]:
    """The headers of its ancestors, and what binds the names there. Empty if that is not all."""
    found = set()
    for file, each in ancestors_of(modules, path, definition):
        if _is_opaque(each):
            return set()
        bindings = modules.outlines[file].bindings
        bound = (p.statement for read in each.reads for p in bindings.get(read.split(".")[0], ()))
        found |= {(file, statement.fingerprint) for statement in (each, *bound)}
    return found
