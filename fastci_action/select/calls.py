"""Who calls a function, as far as its name and the recorded callers tell."""

from collections.abc import Container, Iterator

from fastci_action.evidence.model import FILE, FORMER, Actor, Function
from fastci_action.select.classes import has_library_base
from fastci_action.select.graph import Graph
from fastci_action.select.readers import Found
from fastci_action.source.outline import Place


def callers_of(graph: Graph, function: Function) -> set[Function]:
    """One at the line `FILE` says that it was called too often for each caller to be seen."""
    calls = graph.evidence.calls[function.path]
    return {caller for line, caller in calls if line == function.line}


def actors_past_cap(graph: Graph, function: Function) -> set[Actor]:
    """Those whose later calls of it were not examined. The recorder notes that as context 0."""
    uses = graph.evidence.uses[function.path]
    return {FORMER, *(use.actor for use in uses if (function.line, 0) in use.contexts)}


def naming(graph: Graph, path: str, function: Place) -> list[Found]:
    """The statements that may look it up."""
    readers, name = graph.readers, function.statement.name
    if function.owner:
        return [*readers.of_attribute(name), *readers.of_attribute("*")]
    return list(readers.of_name(path, name))


def may_be_called_unnamed(graph: Graph, path: str, function: Place, by: Container[Actor]) -> bool:
    """By an operator, by a library, or as a callback."""
    definition = function.statement
    if definition.is_special or function.function or not definition.is_plain:
        return True
    if function.owner and has_library_base(graph, path, function.owner):
        return True
    return _was_called_unnamed(graph, path, function) or any(
        place.runs_at_import or any(use.actor in by for use in uses)
        for file, place in _taking(graph, path, function)
        for uses in [graph.uses_of(file, place.statement.header_lines, place)]
    )


def _was_called_unnamed(graph: Graph, path: str, function: Place) -> bool:
    definition = function.statement
    callers = callers_of(graph, Function(path, definition.first))
    spans: dict[str, int] = {}
    for file, place in naming(graph, path, function):
        around = (place.function or place.owner or place.statement).lines
        spans[file] = spans.get(file, 0) | around | (not place.function)  # line 0 is the module
    return any(line != FILE and not spans.get(file, 0) >> line & 1 for file, line in callers)


def _taking(graph: Graph, path: str, function: Place) -> Iterator[Found]:
    """Those that do more with it than call it."""
    name = function.statement.name
    if "property" in function.statement.decorators:
        return
    for file, place in naming(graph, path, function):
        statement = place.statement
        if statement.kind != "import":
            words = {name, "*"}.intersection(statement.attributes + statement.names)
            if not words or not words.issubset(statement.only_called):
                yield file, place
        elif place.function:  # what it binds is local, and has no readers of its own
            for each in place.function.walk():
                is_renamed = statement.name != name and each.mentions(statement.name)
                if is_renamed or (each.mentions(name) and name not in each.only_called):
                    yield file, place
