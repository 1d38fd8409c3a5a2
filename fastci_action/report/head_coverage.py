"""Coverage at the head: the lines of this run, with the recorded ones of the tests not run."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from fastci_action.confirm.run import Run
from fastci_action.evidence.model import Actor
from fastci_action.project.context import Project
from fastci_action.report import coverage_delta, coverage_floor
from fastci_action.report.model import Coverage, Floor
from fastci_action.source.statements import Statements


def coverage_of(run: Run, counted: Mapping[str, Statements]) -> Coverage:
    plan = run.plan
    base = plan.evidence.snapshot.coverage if plan.evidence else {}
    recounted = [
        path for path in counted if path not in base or base[path].statements != counted[path]
    ]
    paths, diffs = [*recounted, *plan.change.lines], plan.analysis.diffs
    executed = coverage_delta.lines_at_head(
        plan.evidence, diffs, paths, run.results.footprints, _superseded(run)
    )
    return coverage_delta.coverage_delta(base, counted, executed, plan.change.lines)


def with_floor(project: Project, run: Run, coverage: Coverage) -> tuple[Run, Coverage]:
    """A shard leaves the verdict on the project's floor to the merge."""
    if run.has_failed or run.unreached or run.plan.over_budget:
        return run, coverage
    floor = _floor(project, run)
    if run.plan.share:
        return run, structs.replace(coverage, floor=floor)
    return replace(run, results=run.results.with_errors(*coverage_floor.shortfall(floor))), coverage


def _floor(project: Project, run: Run) -> Floor | None:
    plan = run.plan
    recorded = plan.evidence.snapshot.pytest_cov if plan.evidence else None
    has_started = run.results.attempts or plan.was_collected
    if plan.evidence and not recorded and not plan.analysis.impact.everything:
        return None  # an earlier format did not keep the lines that count
    options = run.results.startup.pytest_cov if has_started else recorded
    carried = plan.evidence, plan.analysis.diffs, _superseded(run)
    return coverage_floor.floor_of(project, options, run.results.footprints, *carried)


def _superseded(run: Run) -> set[Actor]:
    plan = run.plan
    elsewhere = (test for test in plan.reasons if not plan.owns(test))  # their shards count them
    traced = (test for test, each in run.results.of.items() if each.test.is_traced)
    rerun = plan.analysis.superseded_by({*traced, *elsewhere}, plan.cases)
    return rerun | plan.analysis.reimported(run.results.footprints)
