"""Whether a change may rely on the order of a set, which differs from one process to the next."""

from fastci_action.change import ChangeAnalysis
from fastci_action.source.diff import Edit
from fastci_action.source.outline import Place
from fastci_action.source.roles import is_test_code

_NEAR_LINES = 40


def may_rely_on_hashes(analysis: ChangeAnalysis) -> bool:
    """An edit that a test may come to drops a sort, or has a set near it."""
    impact = analysis.impact
    if not analysis.revision or analysis.revision.packages:
        return True
    causes = {reason.cause for reasons in impact.reasons.values() for reason in reasons}
    reaching = {cause.path for cause in causes if cause}
    return any(
        _is_near_a_set(edit)
        for path, diff in analysis.revision.diffs.items()
        for edit in diff.edits
        if impact.everything
        or path in reaching
        or is_test_code(path)
        or (reaching and _defines(edit))
    )


def _defines(edit: Edit) -> bool:
    """What is new reaches no recorded test, but the edits that do may call it."""
    return edit.place.runs_at_import


def _is_near_a_set(edit: Edit) -> bool:
    old = (each for place in edit.old for each in place.statement.walk())
    drops_sort = any(each.mentions("sorted") or each.mentions("sort") for each in old)
    return drops_sort or any(map(_has_set_around, edit.new))


def _has_set_around(place: Place) -> bool:
    statement = place.statement
    near = range(statement.first - _NEAR_LINES, statement.last + _NEAR_LINES)
    around = (each for each in (place.function or statement).walk() if each.first in near)
    return any(each.has_set for each in (*around, *place.parents))
