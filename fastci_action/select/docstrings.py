"""Who can see a docstring: doctest, the project's code, and libraries."""

from fastci_action.select.flow import Flow
from fastci_action.select.model import DOCSTRINGS, Cause, Reason, searched_path
from fastci_action.select.modules import parts_of
from fastci_action.select.reflection import is_defined_for_library
from fastci_action.source.outline import Place, Statement


def follow_docstrings(flow: Flow, path: str, places: list[Place]) -> None:
    """`places` are the definitions whose docstring changed. The module's own may have too."""
    graph, cause = flow.graph, Cause("a docstring", path)
    reason = Reason("depends", f"reads a docstring of {path}", cause)
    flow.was_read(DOCSTRINGS + path, graph.evidence.uses[DOCSTRINGS + path], reason)
    for place in places:
        outermost = place.owner or place.statement
        if not is_defined_for_library(graph.old, path, place):
            flow.reach_readers(graph.readers.passing_to_library(path, outermost.name), cause)
        elif place.runs_at_import:
            flow.statement_affected(path, Place(outermost), cause)
        else:
            flow.reach_lines(path, place.statement.lines, place, reason)
    flow.reach_readers(graph.readers.of_attribute("__doc__"), cause)
    flow.word_changed("getdoc", cause)
    # Not a function that merely imports a package above the module, or a name from it.
    readers, own = graph.readers.of_name(path, "__doc__"), parts_of(path)[-1]
    flow.reach_readers((each for each in readers if _may_read_doc(each[1].statement, own)), cause)
    _follow_doctests(flow, path)


def _follow_doctests(flow: Flow, path: str) -> None:
    evidence, impact = flow.graph.evidence, flow.impact
    if evidence.uses[searched_path(path)]:  # it may hold the first doctest
        impact.needs_collection = True
    for test, recording in evidence.tests.items():
        if recording.case.is_doctest:
            impact.needs_collection = True
            if recording.case.path == path:
                reason = Reason("itself", f"a docstring changed in {path}", Cause(path, path))
                impact.add(test, reason)


def _may_read_doc(statement: Statement, module: str) -> bool:
    return statement.kind != "import" or statement.loads.rpartition(".")[2] in ("__doc__", module)
