"""Runs the whole suite as plain pytest would, where leaving a few tests out costs more.

Tests that are left out, moved or spread over processes call for watching what each test leaves.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from fastci_action.evidence.model import Case, Evidence
from fastci_action.execute.collect import may_start_together
from fastci_action.execute.options import RunOptions
from fastci_action.execute.run import is_simulated
from fastci_action.plan import Plan
from fastci_action.project import machine
from fastci_action.project.context import Project
from fastci_action.select import Reason

_QUICKER = Reason("unsure", "running the whole suite is quicker than watching what its tests share")
_LEAST_SECONDS = 0.5  # to be worth giving up the order of risk
_TRACING_SECONDS = 1.0  # after which the plan's own tests are spared it


def whole_if_quicker(
    plan: Plan, project: Project, options: RunOptions, followers: Set[str] = frozenset()
) -> Plan:
    """Than the plan's tests, or than its `followers` once the others have run.

    Not for a run that may stop early, which needs its riskiest tests first.
    """
    pending = followers or plan.to_run
    if plan.share or options.fail_fast or options.deadline < math.inf or not pending:
        return plan
    known = plan.recordings
    tests = plan.to_run.union(
        case.id for case in plan.cases if case.id in known and known[case.id].outcome != "needs-gpu"
    )
    if evidence := plan.evidence:
        watching = sum(known[test].watch_seconds for test in pending & known.keys())
        planned = plan.seconds(pending)
        tracing = sum(planned.values()) * max(1 - (evidence.snapshot.pace or 1), 0)
        if not followers:  # tracing alone is no reason to give up the plan
            tracing = min(tracing, _TRACING_SECONDS, watching)
        saved = _seconds_saved(plan, planned, tests, evidence, project, options)
        if watching + tracing < _LEAST_SECONDS + saved:
            return plan
    return replace(plan.with_more(dict.fromkeys(tests, _QUICKER)), is_whole=True)


def _seconds_saved(
    plan: Plan,
    planned: Mapping[str, float],
    tests: set[str],
    evidence: Evidence,
    project: Project,
    options: RunOptions,
) -> float:
    """By running only the `planned` of these tests."""
    snapshot = evidence.snapshot
    cases = [case for case in plan.cases if case.id in tests]
    selected = [case for case in cases if case.id in planned]
    left_out = sum(plan.at_full_size(tests).seconds(tests).values()) - sum(planned.values())

    def ways(some: list[Case]) -> int:
        return len({is_simulated(case, project, options) for case in some})

    starts = float(ways(cases) - ways(selected))
    if not plan.was_collected:  # as if each file took an equal share of the start
        starts += 1 - len({case.path for case in selected}) / len({case.path for case in cases})
    in_parallel = 0.0
    if may_start_together(project, evidence):
        bound = {case.path for case in selected if case.id in plan.order_bound}
        free = sum(planned[case.id] for case in selected if case.path not in bound)
        jobs = project.settings.jobs or machine.cores()
        in_parallel = max(free * (1 - 1 / jobs) - snapshot.startup_seconds, 0)
    return (snapshot.pace or 1) * (left_out + starts * snapshot.startup_seconds + in_parallel)
