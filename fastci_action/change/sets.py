"""Whether a change may rely on the order of a set, which differs from one process to the next."""

import re
from pathlib import Path

from fastci_action.change import ChangeAnalysis
from fastci_action.source.diff import Edit

_OF_SETS = re.compile(
    rb"\b(set|Set|frozenset|hash|keys|union|intersection|difference)\b|\{[^:{}]*(,| for )[^:{}]*\}"
)


def may_rely_on_hashes(analysis: ChangeAnalysis, root: Path) -> bool:
    """It drops a sort, or there is a set in a function or statement that it edits."""
    if not analysis.revision or analysis.revision.packages:
        return True
    return any(
        _is_near_a_set(edit, root / path)
        for path, diff in analysis.revision.diffs.items()
        for edit in diff.edits
    )


def _is_near_a_set(edit: Edit, file: Path) -> bool:
    old = (each for place in edit.old for each in place.statement.walk())
    if any(each.mentions("sorted") or each.mentions("sort") for each in old):
        return True
    lines = file.read_bytes().splitlines() if edit.new and file.is_file() else []
    around = (place.function or place.statement for place in edit.new)
    return any(_OF_SETS.search(b" ".join(lines[each.first - 1 : each.last])) for each in around)
