"""What the reader of a plan should know besides its tests."""

import time
from collections.abc import Container, Iterator

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import Evidence
from fastci_action.plan.selection import Selection, tests_gone
from fastci_action.support.text import plural

STALE_DAYS = 7


def days_behind(evidence: Evidence | None, current_commits: Container[str]) -> int:
    if not evidence or evidence.snapshot.commit in current_commits:
        return 0
    return int((time.time() - evidence.snapshot.time) / 86_400)


def notes_on(
    analysis: ChangeAnalysis, selection: Selection, days: int, is_collected: bool
) -> Iterator[str]:
    yield from analysis.notes
    if days >= STALE_DAYS:
        yield f"The evidence is {days} days old, and the base has moved on since."
    if analysis.impact.everything:
        yield f"Every test runs: {analysis.impact.everything.text}."
    if is_collected and (gone := tests_gone(selection.cases, analysis)):
        yield f"The suite has lost {plural(len(gone), 'recorded test')}, such as {gone[0].id}."
