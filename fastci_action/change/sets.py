"""Whether a change may rely on the order of a set, which differs from one process to the next."""

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.footprints import Footprints
from fastci_action.source.diff import Edit
from fastci_action.source.outline import Place

_NEAR_LINES = 40
_SHARED_SEED = "<shared seed>", "probed"


def may_rely_on_hashes(analysis: ChangeAnalysis) -> bool:
    """An edit that reaches a test drops a sort, or has a set near it."""
    if not analysis.revision or analysis.revision.packages:
        return True
    impact = analysis.impact
    causes = {reason.cause for reasons in impact.reasons.values() for reason in reasons}
    reaching = {id(cause.edit) for cause in causes if cause}
    edits = (edit for diff in analysis.revision.diffs.values() for edit in diff.edits)
    return any(_is_near_a_set(e) for e in edits if impact.everything or id(e) in reaching)


def ran_new_sets(analysis: ChangeAnalysis, footprints: Footprints) -> bool:
    """Only a run shows whether a test comes to a new function."""
    for path, diff in analysis.diffs.items():
        statements = (each for edit in diff.edits for each in edit.new_statements)
        for lines in (each.header_lines for each in statements if each.has_set):
            runs = (each for actor, each in footprints.of.items() if actor.kind != "import")
            if any(each.lines.get((path, "ran"), 0) & lines for each in runs):
                return True
    return False


def sharing_seeds(tests: set[str], footprints: Footprints) -> set[str]:
    """Those that started more ranks than there were seeds. All, if a wider fixture did."""
    actors = {actor for actor, each in footprints.of.items() if _SHARED_SEED in each.lines}
    is_of_tests = all(each.kind == "test" for each in actors)
    return {each.name for each in actors} & tests if is_of_tests else tests


def _is_near_a_set(edit: Edit) -> bool:
    old = (each for place in edit.old for each in place.statement.walk())
    drops_sort = any(each.mentions("sorted") or each.mentions("sort") for each in old)
    return drops_sort or any(map(_has_set_around, edit.new))


def _has_set_around(place: Place) -> bool:
    if not place.function:
        return any(each.statement.has_set for each in place.walk(enter_functions=False))
    near = range(place.statement.first - _NEAR_LINES, place.statement.last + _NEAR_LINES)
    around = (each for each in place.function.walk() if each.first in near)
    return any(each.has_set for each in (*around, *place.parents))
