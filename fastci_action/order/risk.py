"""Scores how likely each selected test is to fail, and says why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from fastci_action.evidence.model import Evidence, History
from fastci_action.select import Reason
from fastci_action.select.model import Cause

Signs = dict[str, float]  # each an independent chance of failure

# These chances are judgements, not fitted values.
_BY_KIND = {"itself": 0.5, "runs": 0.3, "depends": 0.15, "unsure": 0.05, "stuck": 0.01}
_DECAY = 0.6  # for each run since a failure
_MOST_FACTORS = 3
_FIX = re.compile(r"\b(fix|bug|revert|regression|hotfix)", re.IGNORECASE)
_COMMUNICATES = re.compile(
    r"all_?(reduce|gather|to_all)|reduce_scatter|broadcast|barrier|\bi?(send|recv)\b|_group\b"
    r"|get_rank|world_size"
)


class Risk(NamedTuple):
    score: float  # from 0 to 1
    factors: tuple[str, ...]  # the weightiest first


def risks(
    selected: Mapping[str, Sequence[Reason]],
    evidence: Evidence | None,
    history: Mapping[str, History],
    past: Mapping[str, Sequence[str]],
) -> dict[str, Risk]:
    """`past` has the subjects of the recent commits to each file."""
    reached = {
        test: {each.cause for each in reasons if each.cause and each.kind != "unsure"}
        for test, reasons in selected.items()
    }
    tests_of = Counter(cause for causes in reached.values() for cause in causes)
    of_cause = {cause: _of_change(cause, evidence, past.get(cause.path, ())) for cause in tests_of}
    on_communication = {cause for cause in tests_of if _touches_communication(cause)}
    found = {}
    for test, causes in reached.items():
        signs = _of_history(history.get(test))
        for cause in causes:
            signs |= {sign: max(p, signs.get(sign, 0)) for sign, p in of_cause[cause].items()}
        if causes:
            parts = f"selected by {len(causes):,} part{'s' * (len(causes) > 1)} of the change"
            signs[parts] = 0.4 * len(causes) / len(tests_of)
            signs["few other tests reach it"] = 0.2 / min(tests_of[cause] for cause in causes)
        if evidence and test in evidence.tests and evidence.tests[test].pattern:
            is_touched = bool(causes & on_communication)
            signs["communication changed" if is_touched else "communicates"] = (
                0.1 + 0.3 * is_touched
            )
        weightiest = sorted((s for s in signs if signs[s] >= 0.05), key=lambda s: (-signs[s], s))
        score = round(
            1 - prod(1 - p for p in (_BY_KIND[selected[test][0].kind], *signs.values())), 3
        )
        found[test] = Risk(score, tuple(weightiest[:_MOST_FACTORS]))
    return found


def _of_history(history: History | None) -> Signs:
    """A flaky test's failures say little about the change."""
    if not history:
        return {}
    return {
        "failed lately": _decayed(history.failures, 0.6),
        "was flaky lately": _decayed(history.flakes, 0.06),
        "once failed after being deferred": 0.35 * bool(history.escapes),
    }


def _decayed(runs: int, latest: float) -> float:
    ages = (age for age in range(runs.bit_length()) if runs >> age & 1)
    return 1 - prod(1 - latest * _DECAY**age for age in ages)


def _of_change(cause: Cause, evidence: Evidence | None, subjects: Sequence[str]) -> Signs:
    edit = cause.edit
    size = len(edit.new_statements) + len(edit.old) if edit else 1
    function = edit.witnesses[0].function if edit and edit.witnesses else None
    calls = evidence.calls[cause.path] if evidence and function else ()
    callers = sum(function is not None and line == function.first for line, _ in calls)
    fixes = sum(bool(_FIX.search(subject)) for subject in subjects)
    by_size = _levelling(size, half_at=20, most=0.4)
    return {
        "the change is large" if size >= 20 else "several statements changed": by_size,
        "the file changes often": _levelling(len(subjects), half_at=20, most=0.2),
        "the file has needed fixes": _levelling(fixes, half_at=5, most=0.25),
        "the function has many callers": _levelling(callers, half_at=10, most=0.2),
    }


def _levelling(count: int, half_at: int, most: float) -> float:
    return most * count / (count + half_at)


def _touches_communication(cause: Cause) -> bool:
    if not cause.edit:
        return False
    statements = (*cause.edit.new_statements, *(old.statement for old in cause.edit.old))
    return any(_COMMUNICATES.search(" ".join(each.attributes + each.names)) for each in statements)
