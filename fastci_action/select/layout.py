"""Changes that leave the syntax trees of statements alone: comments, line numbers and order."""

from fastci_action.select.flow import Flow
from fastci_action.select.graph import Graph
from fastci_action.select.model import Cause, Reason, Revision
from fastci_action.source.diff import Diff, displaced
from fastci_action.source.outline import Outline
from fastci_action.source.roles import is_test_code

_LINE_NUMBERS = ("co_firstlineno", "f_lineno", "lineno", "tb_lineno")


def follow_layout(flow: Flow, graph: Graph, revision: Revision, path: str) -> None:
    """Of a Python file that both versions have."""
    diff, uses = revision.diffs[path], graph.evidence.uses[path]
    cause = Cause(f"the layout of {path}", path)
    # A signature that is read counts as one line.
    if quoting := [u for u in uses if u.how == "inspected" and u.lines.bit_count() > 1]:
        reworded = revision.reworded_lines(path)
        for use in (use for use in quoting if use.lines & reworded):
            flow.reach(use.actor, Reason("depends", f"reads the source of {path}", cause))
    if any(old.first != new.first for old, new in diff.kept):
        _follow_line_numbers(flow, graph, path, cause)
    if _has_new_order(diff, revision.old[path], revision.new[path]):
        _follow_order(flow, revision.old[path], cause)


def _follow_order(flow: Flow, outline: Outline, cause: Cause) -> None:
    """A module's or a class's namespace lists its definitions in their order."""
    for word in ("vars", "__dict__"):
        flow.word_changed(word, cause)
    for place in outline.places:
        if "." in place.statement.dynamic or "metaclass" in place.statement.names:
            flow.reach_readers([(cause.path, place)], cause)


def _follow_line_numbers(flow: Flow, graph: Graph, path: str, cause: Cause) -> None:
    ran = {use.actor for use in graph.evidence.uses[path] if use.actor.kind == "test"}
    reason = Reason("unsure", f"may check a line number of {path}", cause)
    for name in _LINE_NUMBERS if ran else ():
        for file, place in graph.readers.of_attribute(name):
            uses = graph.uses_of(file, place.statement.header_lines, place)
            for actor in ran.intersection(use.actor for use in uses if is_test_code(file)):
                flow.reach(actor, reason)


def _has_new_order(diff: Diff, old: Outline, new: Outline) -> bool:
    if not diff.is_reordered:
        return False
    names = ([p.name for p in each.top_level if not p.statement.loads] for each in (old, new))
    return bool(displaced(*names) - {""})
