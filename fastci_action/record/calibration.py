"""Tries the heaviest of the tests that were just recorded at smaller sizes."""

import time
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from fastci_action import reduce
from fastci_action.evidence.model import Actor, Calibration, Recording, Workload
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests
from fastci_action.support.text import plural

_LEAST_BUDGET_SECONDS = 120
_SLACK_SECONDS = 60  # for pytest's start-up, beyond a test's own time


def calibrate(
    pool: WorkerPool, recordings: Mapping[str, Recording], full: Results, options: RunOptions
) -> dict[str, Calibration]:
    """As many tests as the budget would allow at full size."""
    accepted: dict[str, Calibration] = {}
    values: dict[str, reduce.Values] = {}
    spent = sum(each.test.seconds for each in full.of.values())
    budget = pool.project.settings.calibration_budget or max(_LEAST_BUDGET_SECONDS, spent / 2)
    deadline = min(time.monotonic() + budget, options.deadline)
    options = replace(
        options.for_retry(),
        recordings=recordings,
        changed_tests=(),
        is_shown=False,
        repeats_seeds=True,
    )
    heavy = [test for test in full.of if reduce.is_worth_reducing(recordings[test])]
    heavy.sort(key=lambda test: -recordings[test].seconds)
    untried = {test: reduce.trials(full.of[test].test.knobs) for test in heavy}
    tried = dict.fromkeys(heavy, 0)
    while True:
        trial, left = {}, deadline - time.monotonic() - full.startup.seconds
        # A first trial is the likeliest to hold, so every test gets one before any gets a second.
        for test in sorted(heavy, key=lambda test: tried[test]):
            if untried[test] and test not in accepted and left > 0:
                trial[test] = untried[test].pop(0)
                tried[test] += 1
                left -= recordings[test].seconds
        if not trial:
            break
        with pool.progress.stage(f"Trying {plural(len(trial), 'test')} at a reduced size"):
            results = _run_small(pool, trial, replace(options, deadline=deadline))
        for test in trial.keys() & results.of.keys():
            small = results.of[test].recording(recordings[test].case)
            was, now = (each.footprints.of[Actor("test", test)] for each in (full, results))
            if reduce.proves_the_same(recordings[test], small, was.ran, now.ran):
                aliases = {knob: _passed_as(knob, now.aliases) for knob in trial[test]}
                accepted[test] = Calibration(
                    trial[test], small.seconds, aliases, training=small.training
                )
                values[test] = now.values
    if not accepted:
        return {}
    with pool.progress.stage(f"Running {plural(len(accepted), 'reduced test')} again"):
        again = _run_small(pool, {t: each.workload for t, each in accepted.items()}, options)
    found = {}
    for test in filter(accepted.__contains__, again.passes):
        second = again.footprints.of[Actor("test", test)].values
        steady, unsteady = reduce.steady_values(values[test], second)
        if steady:
            found[test] = structs.replace(accepted[test], values=steady, unsteady=tuple(unsteady))
    return found


def _run_small(pool: WorkerPool, workloads: Mapping[str, Workload], options: RunOptions) -> Results:
    recordings = [each for test, each in options.recordings.items() if test in workloads]
    limit = max(each.seconds for each in recordings) + _SLACK_SECONDS
    cases = [each.case for each in recordings]
    return run_tests(pool, cases, replace(options, time_limit=limit), workloads)


def _passed_as(knob: str, aliases: set[str]) -> tuple[str, ...]:
    pairs = (alias.split(" ", 1) for alias in aliases)
    return tuple(sorted({name.lower().strip("_") for each, name in pairs if each == knob}))
