"""Which pruned tests must run after all, once their stand-ins have."""

from collections.abc import Container
from functools import cache

from fastci_action.execute.runner import Runner
from fastci_action.plan import Plan
from fastci_action.report.model import Coverage
from fastci_action.select.model import Cause
from fastci_action.source.outline import Statement


def to_recall(
    plan: Plan, runner: Runner, coverage: Coverage, tolerated: Container[str]
) -> set[str]:
    """Those whose stand-in showed nothing, and those that may cover a changed line or branch."""

    @cache
    def has_gap(cause: Cause) -> bool:
        statements = cause.edit.new_statements if cause.edit else ()
        uncovered = coverage.uncovered.get(cause.path, ())
        return any(
            each.first in uncovered or _may_go_one_way(each, cause.path, runner)
            for each in statements
        )

    def showed_nothing(test: str) -> bool:
        result = runner.results.get(test)
        return bool(result and (result.outcome not in ("passed", "failed") or test in tolerated))

    return {
        test
        for test, stand_in in plan.stand_ins.items()
        if showed_nothing(stand_in)
        or any(reason.cause and has_gap(reason.cause) for reason in plan.reasons[test])
    }


def _may_go_one_way(statement: Statement, path: str, runner: Runner) -> bool:
    """With no `else`, lines show the other way only in a test that never entered the block."""
    if not statement.is_choice or statement.blocks[1]:
        return False
    runs = (each.lines.get((path, "ran"), 0) for each in runner.footprints.of.values())
    body = sum(each.lines for each in statement.blocks[0][:1])
    return not any(lines & statement.header_lines and not lines & body for lines in runs)
