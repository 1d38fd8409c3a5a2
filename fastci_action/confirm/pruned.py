"""Which pruned tests must run after all, once their stand-ins have."""

from collections.abc import Container, Mapping
from functools import cache

from fastci_action.confirm.run import Run
from fastci_action.evidence.footprints import Footprints
from fastci_action.select.model import Cause
from fastci_action.source.outline import Statement


def pruned_to_run(run: Run, uncovered: Mapping[str, Container[int]]) -> set[str]:
    """Those whose stand-in showed nothing, and those that may cover a changed line or branch."""

    @cache
    def has_gap(cause: Cause) -> bool:
        return any(
            each.first in uncovered.get(cause.path, ())
            or _may_go_one_way(each, cause.path, run.results.footprints)
            for each in (cause.edit.new_statements if cause.edit else ())
        )

    def showed_nothing(test: str) -> bool:
        result = run.results.of.get(test)
        is_tolerated = test in run.options.tolerated
        return bool(result and (result.outcome not in ("passed", "failed") or is_tolerated))

    return {
        test
        for test, stand_in in run.plan.stand_ins.items()
        if showed_nothing(stand_in)
        or any(reason.cause and has_gap(reason.cause) for reason in run.plan.reasons[test])
    }


def _may_go_one_way(statement: Statement, path: str, footprints: Footprints) -> bool:
    """With no `else`, lines show the other way only in a test that never entered the block."""
    if not statement.is_choice or statement.blocks[1]:
        return False
    runs = (each.lines.get((path, "ran"), 0) for each in footprints.of.values())
    body = sum(each.lines for each in statement.blocks[0][:1])
    return not any(lines & statement.header_lines and not lines & body for lines in runs)
