"""What a run has to trace, and what the recording can tell in its place."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator

from fastci_action.execute.batch import ChangedFunction, Sparing
from fastci_action.plan import Plan
from fastci_action.source.diff import Edit
from fastci_action.source.outline import Place, Statement

Function = tuple[str, Statement]  # with its path


def sparing_for(
    plan: Plan, tests: Collection[str], edited: Container[str], has_failed: bool
) -> Sparing:
    def is_unlike_base(test: str) -> bool:
        known = plan.recordings.get(test)
        return not known or known.outcome == "failed" or test in edited or test in plan.workloads

    functions = list(_changed_functions(plan, tests))
    return Sparing(functions, list(filter(is_unlike_base, tests)), has_failed, plan.is_whole)


def _changed_functions(plan: Plan, tests: Collection[str]) -> Iterator[ChangedFunction]:
    changed: dict[Function, list[Statement]] = defaultdict(list)
    entering: dict[Function, set[str]] = defaultdict(set)
    for path, diff in plan.analysis.diffs.items():
        for edit in diff.edits:
            on_base = _entering_on_base(plan, path, edit)
            for place in _in_functions(edit):
                assert place.function
                changed[path, place.function].append(place.statement)
                entering[path, place.function] |= on_base
    # A new function is expected in the tests that come to a new statement with its name.
    waiting = [each for each in changed if entering[each]]
    new = [each for each in changed if not entering[each]]
    for caller in waiting:
        for callee in new:
            is_named = any(each.mentions(callee[1].name) for each in changed[caller])
            if is_named and not entering[callee] >= entering[caller]:
                entering[callee] |= entering[caller]
                waiting.append(callee)
    for function, statements in changed.items():
        spans = sorted(span for each in statements for span in each.starts)
        yield ChangedFunction(function[0], spans, sorted(entering[function].intersection(tests)))


def _in_functions(edit: Edit) -> Iterator[Place]:
    """An import is always traced."""
    places = edit.new if edit.is_header else (p for new in edit.new for p in new.walk())
    return (each for each in places if each.function and each.statement.kind != "silent")


def _entering_on_base(plan: Plan, path: str, edit: Edit) -> set[str]:
    graph, found = plan.analysis.graph, set[str]()
    assert graph
    for place in (*edit.old, *edit.witnesses):
        lines = (place.function or place.statement).lines
        for use in graph.uses_of(path, lines, place):
            found.update((use.actor.name, *graph.tests_served_by.get(use.actor, ())))
    return found
