"""What a run has to trace, and what the recording can tell in its place."""

from collections.abc import Collection, Container, Iterator

from fastci_action.execute.batch import Sparing
from fastci_action.plan import Plan
from fastci_action.source.diff import Diff


def sparing_for(
    plan: Plan, tests: Collection[str], edited: Container[str], has_failed: bool
) -> Sparing:
    def is_unlike_base(test: str) -> bool:
        known = plan.recordings.get(test)
        return not known or known.outcome == "failed" or test in edited or test in plan.workloads

    statements = {path: sorted(_changed_in(diff)) for path, diff in plan.analysis.diffs.items()}
    return Sparing(statements, list(filter(is_unlike_base, tests)), has_failed, plan.is_whole)


def _changed_in(diff: Diff) -> Iterator[tuple[int, int]]:
    """An import is always traced."""
    for edit in diff.edits:
        places = edit.new if edit.is_header else (p for new in edit.new for p in new.walk())
        for place in places:
            if place.function and place.statement.kind != "silent":
                yield from place.statement.starts
