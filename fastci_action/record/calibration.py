"""Tries the heaviest of the tests that were just recorded at smaller sizes."""

import math
import time
from collections.abc import Mapping

from msgspec.structs import replace

from fastci_action import reduce
from fastci_action.evidence.model import Actor, Calibration, Recording, Workload
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.project.context import Project

_LEAST_BUDGET_SECONDS = 120
_SLACK_SECONDS = 60  # for pytest's start-up, beyond a test's own time


def calibrate(
    project: Project, recordings: Mapping[str, Recording], full: Runner, progress: Progress
) -> dict[str, Calibration]:
    """As many tests as the budget would allow at full size."""
    accepted: dict[str, Calibration] = {}
    values: dict[str, reduce.Values] = {}
    spent = sum(each.test.seconds for each in full.results.values())
    budget = project.settings.calibration_budget or max(_LEAST_BUDGET_SECONDS, spent / 2)
    deadline = min(time.monotonic() + budget, full.deadline)
    heavy = [test for test in full.results if reduce.is_worth_shrinking(recordings[test])]
    heavy.sort(key=lambda test: -recordings[test].seconds)
    untried = {test: reduce.trials(full.results[test].test.knobs) for test in heavy}
    tried = dict.fromkeys(heavy, 0)
    while True:
        trial, left = {}, deadline - time.monotonic() - full.startup_seconds
        # A first trial is the likeliest to hold, so every test gets one before any gets a second.
        for test in sorted(heavy, key=lambda test: tried[test]):
            if untried[test] and test not in accepted and left > 0:
                trial[test] = untried[test].pop(0)
                tried[test] += 1
                left -= recordings[test].seconds
        if not trial:
            break
        with progress.stage(f"Trying {len(trial)} test(s) at a smaller size"):
            runner = _run_small(trial, recordings, full, deadline)  # a failure may restart pytest
        for test in trial.keys() & runner.results.keys():
            small = runner.results[test].recording(recordings[test].case)
            was, now = (each.footprints.of[Actor("test", test)] for each in (full, runner))
            if reduce.proves_the_same(recordings[test], small, was.ran, now.ran):
                aliases = {knob: _passed_as(knob, now.aliases) for knob in trial[test]}
                accepted[test] = Calibration(trial[test], small.seconds, aliases)
                values[test] = now.values
    if not accepted:
        return {}
    with progress.stage(f"Running {len(accepted)} smaller test(s) again, for their values"):
        again = _run_small({t: each.workload for t, each in accepted.items()}, recordings, full)
    passed = (test for test, each in again.results.items() if each.outcome == "passed")
    found = {}
    for test in filter(accepted.__contains__, passed):
        second = again.footprints.of[Actor("test", test)].values
        steady, unsteady = reduce.steady_values(values[test], second)
        if steady:
            found[test] = replace(accepted[test], values=steady, unsteady=tuple(unsteady))
    return found


def _run_small(
    workloads: Mapping[str, Workload],
    recordings: Mapping[str, Recording],
    full: Runner,
    deadline: float = math.inf,
) -> Runner:
    runner = full.trial()
    runner.recordings, runner.changed_tests, runner.deadline = recordings, (), deadline
    runner.time_limit = max(recordings[test].seconds for test in workloads) + _SLACK_SECONDS
    runner.run([each.case for test, each in recordings.items() if test in workloads], workloads)
    return runner


def _passed_as(knob: str, aliases: set[str]) -> tuple[str, ...]:
    pairs = (alias.split(" ", 1) for alias in aliases)
    return tuple(sorted({name.lower().strip("_") for each, name in pairs if each == knob}))
