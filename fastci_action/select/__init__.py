"""Selects the tests that a change can break. docs/internals/selection.md gives the rules."""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import (
    FORMER,
    Actor,
    Case,
    Evidence,
    History,
    Recording,
    package_path,
)
from fastci_action.select.docstrings import follow_docstrings
from fastci_action.select.edits import follow_edit
from fastci_action.select.environment import (
    INCIDENTAL,
    follow_input,
    follow_package,
    follow_variable,
)
from fastci_action.select.files import follow_file
from fastci_action.select.flow import Flow
from fastci_action.select.graph import Graph
from fastci_action.select.import_runs import Collected
from fastci_action.select.imports import effects_of_loading, folder_of, of_new_order, shadowed_by
from fastci_action.select.layout import follow_layout
from fastci_action.select.model import (
    CONDITION,
    PATH,
    ROOT,
    Cause,
    Impact,
    NarrowImpact,
    Reason,
    Revision,
)
from fastci_action.select.order import ORDER, moved_functions, reordered
from fastci_action.source.outline import Outline
from fastci_action.source.roles import is_documentation, is_test_code

__all__ = [
    "Flow",
    "Graph",
    "Impact",
    "Reason",
    "Revision",
    "add_predecessors",
    "follow_change",
    "follow_collection",
    "impact_of",
    "select",
]

_KINDS = ("itself", "runs", "depends", "unsure", "stuck")


def impact_of(graph: Graph) -> Impact:
    """Without pytest, so any statement that an import may come to counts as run."""
    return follow_change(graph, awaits_collection=False).impact


def follow_change(graph: Graph, awaits_collection: bool = True) -> Flow:
    evidence, revision = graph.evidence, graph.revision
    flow = Flow(graph, awaits_collection=awaits_collection)
    for path in revision.files:
        follow_file(flow, evidence, revision, path)
    for path in revision.diffs:
        _follow_module(flow, evidence, revision, path)
        if revision.files[path] == "added":
            _follow_new_module(flow, graph, path)
        elif revision.files[path] == "modified" and not flow.impact.everything:
            follow_layout(flow, graph, revision, path)
    for package, modules in revision.packages.items():
        follow_package(flow, evidence, package, modules)
    narrow = Flow(graph, impact=NarrowImpact())
    for name, is_certain in revision.variables.items():
        is_wide = is_certain and not INCIDENTAL.fullmatch(name)
        follow_variable(flow if is_wide else narrow, evidence, name, is_certain)
    for path, is_certain in revision.inputs.items():
        follow_input(flow if is_certain else narrow, evidence, path, is_certain)
    impact = flow.finish()
    impact.changed = {path: moved_functions(revision, path) for path in revision.files}
    impact.take_tests_of(narrow.finish())
    _conclude(flow)
    return flow


def follow_collection(flow: Flow, footprints: Footprints) -> None:
    """Adds what depends on the ways that the head's imports have taken."""
    collected, impact = Collected(footprints), flow.impact
    for path, reason in impact.if_collected.items():
        if path in collected.files:
            impact.add_everything(reason)
    graph = flow.graph
    loaded = footprints.resident - graph.evidence.snapshot.resident
    new = sorted(path for path in loaded if path in graph.new.outlines and not impact.everything)
    for path in new:  # also by a name that is computed
        flow.mark(effects_of_loading(graph.new, path), Cause(f"the import of {path}", path))
    if impact.awaits_collection or new:
        flow.resume(collected)
        _conclude(flow)


def _conclude(flow: Flow) -> None:
    graph, evidence, revision = flow.graph, flow.graph.evidence, flow.graph.revision
    impact = flow.finish()
    for path in list(impact.imports_at_risk):
        if graph.loaders_of(path) == {FORMER}:
            flow.module_added_or_removed(path)  # no test is known to load it: try any that may
    flow.finish()
    for path, cause in impact.imports_at_risk.items():
        _try_imports(impact, graph, revision, path, cause)
        for use in evidence.uses[CONDITION]:
            text = f"a mark's condition, in a string, may read a name of {path}"
            flow.reach(use.actor, Reason("unsure", text, cause))
    if not all(map(is_documentation, revision.files)):
        for test, recording in evidence.tests.items():
            if recording.outcome == "needs-gpu":
                impact.add(
                    test, Reason("stuck", "it needs a real GPU, so its evidence is incomplete")
                )


def select(
    cases: Sequence[Case], impact: Impact, evidence: Evidence | None
) -> dict[str, list[Reason]]:
    """The tests to run, each with its reasons, the most direct and the rarest first."""
    selected = {}
    reached = Counter(reason.cause for each in impact.reasons.values() for reason in each)
    moved = dict(reordered(cases, evidence, impact.changed)) if evidence and impact.changed else {}
    for case in cases:
        others = filter(None, [impact.everything, moved.get(case.id)])
        reasons = [*impact.reasons.get(case.id, ()), *others]
        if evidence:
            reasons += _own_reasons(case, evidence.tests.get(case.id))
        if reasons:
            selected[case.id] = sorted(
                reasons, key=lambda reason: (_KINDS.index(reason.kind), reached[reason.cause])
            )
    return selected


def add_predecessors(
    selected: dict[str, list[Reason]], history: Mapping[str, History], cases: Sequence[Case]
) -> frozenset[str]:
    """Selects what tests that depend on order need before them, and returns both."""
    bound = {test for test in selected if any(each.cause == ORDER for each in selected[test])}
    collected = {case.id for case in cases}
    for test in [test for test in history if test in selected]:
        if (after := history[test].after) is not None:
            bound |= {test, *after}
            for earlier in collected.intersection(after):
                reason = Reason("unsure", f"{test} passed only in the recorded order")
                selected.setdefault(earlier, []).append(reason)
    return frozenset(bound)


def _follow_module(flow: Flow, evidence: Evidence, revision: Revision, path: str) -> None:
    diff, cause = revision.diffs[path], Cause(path, path)
    old, new = (side.get(path) or Outline() for side in (revision.old, revision.new))
    if old.error:
        text = f"{path} did not parse: {old.error}"
        flow.impact.add_everything(Reason("unsure", text, cause))
        return
    if revision.files[path] == "modified" and evidence.is_unused(path):
        return  # whatever comes to import it is itself a change, to all that it does
    for edit in diff.edits:
        follow_edit(flow, path, edit)
    is_added_or_removed = revision.files[path] != "modified" or bool(new.error)  # no import works
    if is_added_or_removed:
        flow.module_added_or_removed(path)
    if diff.is_reordered or is_added_or_removed:
        flow.top_level_changed(path, cause)
    if diff.is_reordered:
        flow.mark(of_new_order(flow.graph, path), cause, path)
    if diff.docs_differ:
        follow_docstrings(flow, path, diff.redocumented)
    if any(edit.place.runs_at_import for edit in diff.edits):
        for test, recording in evidence.tests.items():
            if recording.case.is_doctest:  # its code is in no outline, so it may read any name
                flow.impact.add(
                    test, Reason("unsure", f"a doctest may read a name of {path}", cause)
                )


def _follow_new_module(flow: Flow, graph: Graph, path: str) -> None:
    """Whoever imports a library may now get this file: that need not be the project's code."""
    evidence, cause = graph.evidence, Cause(path, path)
    if path.endswith("/__init__.py") and is_test_code(path):  # pytest put the folder on `sys.path`
        reason = Reason("depends", f"imports from the folder of {path}", cause)
        flow.reach_processes(PATH + path.removesuffix("/__init__.py"), reason)
    if not (name := shadowed_by(graph, path)):
        return
    reason = Reason("depends", f"may import {path} in place of {name}", cause)
    for folder in (PATH + folder_of(path), ROOT + folder_of(path)):
        is_everywhere = folder in evidence.snapshot.resident and name not in sys.stdlib_module_names
        flow.reach_processes(package_path(name) if is_everywhere else folder, reason)


def _try_imports(impact: Impact, graph: Graph, revision: Revision, path: str, cause: Cause) -> None:
    """Collection shows a broken import, but only as pytest's own process goes about it."""
    evidence = graph.evidence
    loaders = graph.loaders_of(path)
    names = {actor.name for actor in loaders if actor.kind == "test"}
    if not loaders - {Actor("session")}:
        return
    imports_differ = _may_break_a_cycle(graph, revision, path) and not (
        Actor("session") in loaders and _is_loaded_alike_everywhere(graph, revision, path)
    )
    ways: dict[object, list[str]] = defaultdict(list)  # whether a cycle breaks depends on the entry
    for test, recording in evidence.tests.items():
        if test in names or loaders.intersection(recording.shared):
            if recording.runs_unknown_code:
                impact.add(test, Reason("unsure", f"its inline Python imports {path}", cause))
            elif recording.outcome == "passed":
                ways[recording.scripts if imports_differ else ()].append(test)
    if Actor("session") in loaders:
        ways.pop((), None)
    for tests in ways.values():
        if not any(test in impact.reasons for test in tests):
            cheapest = min(tests, key=lambda test: evidence.tests[test].seconds)
            impact.add(cheapest, Reason("depends", f"shows whether {path} still imports", cause))


def _may_break_a_cycle(graph: Graph, revision: Revision, path: str) -> bool:
    """Whether it now loads other modules, or takes other names from one that loads it in turn."""
    edits = revision.diffs[path].edits if path in revision.diffs else ()
    edited = [p.statement.loads for e in edits for p in (*e.old, *e.new) if p.statement.loads]
    if not edited:
        return False
    waiting = [each for loads in edited for each in graph.new.loaded_by(path, loads)]
    seen = set(waiting)
    while waiting:
        found = set(graph.new.imports_of(waiting.pop())) - seen
        seen |= found
        waiting += found
    return path in seen or graph.old.imports_of(path) != graph.new.imports_of(path)


def _is_loaded_alike_everywhere(graph: Graph, revision: Revision, path: str) -> bool:
    """A condition around an edited import may hold only in another process."""
    edits = (edit for edit in revision.diffs[path].edits if edit.place.runs_at_import)
    edited = (
        p
        for edit in edits
        for place in (*edit.old, *edit.new)
        for p in place.walk(enter_functions=False)
    )
    is_conditional = any(each.statement.loads and each.parents for each in edited)
    return not is_conditional and graph.new.has_one_way_in(path)


def _own_reasons(case: Case, recording: Recording | None) -> list[Reason]:
    if not recording:
        return [Reason("itself", "it is new")]
    if recording.case.setup != case.setup:
        return [Reason("itself", "its fixtures, marks or parameters changed")]
    if recording.outcome == "failed":
        return [Reason("unsure", "it failed when it was recorded, so its evidence is incomplete")]
    if recording.blind_spot:
        return [Reason("unsure", f"its evidence is incomplete: {recording.blind_spot}")]
    return []
