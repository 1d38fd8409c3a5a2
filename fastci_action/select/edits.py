"""Where an edit to a module's statements comes into the flow."""

import re

from fastci_action.evidence.model import AS_SCRIPT, Actor
from fastci_action.select import imports, top_level
from fastci_action.select.effects import LibraryState, library_state_in
from fastci_action.select.flow import Flow
from fastci_action.select.model import Cause, Reason
from fastci_action.select.side_effects import SideEffects
from fastci_action.source.diff import Edit
from fastci_action.source.outline import Place, Statement

_CHANCE = re.compile(r"\b(rand\w*|choice|uniform|bernoulli|time|monotonic|perf_counter|now)\b")
_OF_PROCESS = ("argv", "exit", "open", "print", "read_text", "stderr", "stdin", "stdout", "warn")


def follow_edit(flow: Flow, path: str, edit: Edit) -> None:
    place = edit.place
    cause = Cause(place.name or path, path, place.statement.first, edit)
    follow = _at_import if place.runs_at_import else _in_function
    follow(flow, edit, cause, Reason("runs", f"runs {cause}", cause))


def _in_function(flow: Flow, edit: Edit, cause: Cause, reason: Reason) -> None:
    graph, path = flow.graph, cause.path
    actors: set[Actor] = set()
    for witness in edit.witnesses:
        actors |= flow.reach_lines(path, witness.statement.lines, witness, reason)
        _nondeterministic_branches(flow, witness, cause)
    if not actors:
        return
    for place in (each for old in edit.old for each in old.walk() if each.statement.loads):
        effects = imports.of_import(graph, graph.old, path, place)  # later tests found it loaded
        flow.mark((each for each in effects if not library_state_in(each)), cause)
    for statement in edit.new_statements:
        flow.mark(SideEffects(graph).left_by(graph.new, path, edit.place, statement, actors), cause)


def _nondeterministic_branches(flow: Flow, place: Place, cause: Cause) -> None:
    """A test may take another branch than it did when it was recorded."""
    graph, reason = flow.graph, Reason("unsure", f"may get to {cause} by chance", cause)
    for depth, parent in enumerate(place.parents):
        if parent.is_choice and _CHANCE.search(" ".join(parent.names + parent.attributes)):
            condition = Place(parent, place.parents[:depth])
            flow.reach_lines(cause.path, parent.header_lines, condition, reason)
    if place.function and graph.hypothesis_tests:
        for use in graph.uses_of(cause.path, place.function.lines, place):
            if use.actor in graph.hypothesis_tests:
                flow.reach(use.actor, reason)


def _at_import(flow: Flow, edit: Edit, cause: Cause, reason: Reason) -> None:
    graph, path, place = flow.graph, cause.path, edit.place
    flow.top_level_changed(path, cause)
    flow.reach_lines(path, AS_SCRIPT, place, reason)
    for each in edit.old:
        flow.reach_lines(path, each.statement.lines, each, reason)
    if edit.is_signature:
        flow.mark(top_level.of_signature(graph, graph.new, path, place), cause)
        outermost = place.owner or place.statement
        flow.reach_readers(graph.readers.passing_to_library(path, outermost.name), cause)
        return
    for modules, places in ((graph.old, edit.old), (graph.new, edit.new)):
        for each in places:
            flow.mark(top_level.consequences(graph, modules, path, each), cause, path)
            if any(_uses_process_io(p.statement) for p in each.walk(enter_functions=False)):
                flow.mark([LibraryState("its process", only_in_children=True)], cause, path)
    may_raise = any(each.kind == "import" or each.calls for each in edit.new_statements)
    if may_raise and flow.is_new((path, "guards")):
        flow.import_may_fail(path, cause)


def _uses_process_io(statement: Statement) -> bool:
    """It may then fail, or print what a test reads, in only some of the processes that run it."""
    needs_variable = "os.environ" in statement.reads  # unlike `os.environ.get`
    meets = needs_variable or any(map(statement.mentions, _OF_PROCESS))
    return meets and statement.kind not in ("def", "main")
