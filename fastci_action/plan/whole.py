"""Runs the whole suite as plain pytest would, where leaving a few tests out costs more.

Tests that are left out, moved or spread over processes call for watching what each test leaves.
"""

import math
from dataclasses import replace

from fastci_action.evidence.model import Evidence
from fastci_action.execute.collect import may_start_together
from fastci_action.execute.options import RunOptions
from fastci_action.execute.run import is_simulated
from fastci_action.plan import Plan
from fastci_action.project import machine
from fastci_action.project.context import Project
from fastci_action.select import Reason

_QUICKER = Reason("unsure", "running the whole suite is quicker than watching what its tests share")
_LEAST_SECONDS = 0.5  # to be worth giving up the order of risk


def whole_if_quicker(plan: Plan, project: Project, options: RunOptions) -> Plan:
    """Not for a run that may stop early, which needs its riskiest tests first."""
    if plan.share or options.fail_fast or options.deadline < math.inf or not plan.to_run:
        return plan
    known = plan.recordings
    tests = plan.to_run.union(
        case.id for case in plan.cases if case.id in known and known[case.id].outcome != "needs-gpu"
    )
    if evidence := plan.evidence:
        watching = sum(known[test].watch_seconds for test in plan.to_run & known.keys())
        if watching < _LEAST_SECONDS + _seconds_saved(plan, tests, evidence, project, options):
            return plan
    return replace(plan.with_more(dict.fromkeys(tests, _QUICKER)), is_whole=True)


def _seconds_saved(
    plan: Plan, tests: set[str], evidence: Evidence, project: Project, options: RunOptions
) -> float:
    """By the plan as it is, over running all these tests."""
    pace, planned = evidence.snapshot.pace or 1, plan.seconds(plan.to_run)
    full = plan.at_full_size(tests).seconds(tests)
    startup = evidence.snapshot.startup_seconds
    cases = [case for case in plan.cases if case.id in tests]
    selected = [case for case in cases if case.id in planned]
    files, ways = (
        [len(set(map(kind, each))) for each in (selected, cases)]
        for kind in (lambda case: case.path, lambda case: is_simulated(case, project, options))
    )
    starts = ways[1] - ways[0] + (0 if plan.was_collected else 1 - files[0] / files[1])
    bound = {case.path for case in selected if case.id in plan.order_bound}
    free = sum(planned[case.id] for case in selected if case.path not in bound)
    jobs = (
        (project.settings.jobs or machine.cores()) if may_start_together(project, evidence) else 1
    )
    in_parallel = max(free * (1 - 1 / jobs) - startup, 0)
    return pace * (sum(full.values()) - sum(planned.values()) + starts * startup + in_parallel)
