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
_LEAST_SHARE = 0.2
_SLACK_SECONDS = 60  # for pytest's start-up, beyond a test's own time


def calibrate(
    pool: WorkerPool,
    recordings: Mapping[str, Recording],
    full: Results,
    options: RunOptions,
    earlier: Mapping[str, Calibration],
) -> dict[str, Calibration]:
    """As many tests as the budget would allow at full size. `earlier` spares the search."""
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
    sizes = {t: each for t in heavy if (each := reduce.trials(full.of[t].test.knobs))}
    futile = {t: earlier[t] for t in sizes if _was_futile(earlier.get(t), sizes[t], recordings[t])}
    untried = {t: _in_turn(sizes[t], earlier.get(t)) for t in sizes if t not in futile}
    has_paid = any(earlier[test].workload for test in untried if test in earlier)
    at_stake = sum(recordings[test].seconds for test in untried)
    if not (has_paid or pool.project.settings.calibration_budget or _can_pay(at_stake, full)):
        return futile
    while trial := _next_trials(untried, sizes, recordings, deadline - full.startup.seconds):
        with pool.progress.stage(f"Trying {plural(len(trial), 'test')} at a reduced size"):
            results = _run_small(pool, trial, replace(options, deadline=deadline))
        for test in trial.keys() & results.of.keys():
            whole, small = recordings[test], results.of[test].recording(recordings[test].case)
            was, now = (each.footprints.of[Actor("test", test)] for each in (full, results))
            # If the smallest size saves nothing, the test's time goes to something else.
            saves_nothing = small.outcome == "passed" and not reduce.is_faster(whole, small)
            if reduce.proves_the_same(whole, small, was.ran, now.ran):
                aliases = {knob: _passed_as(knob, now.aliases) for knob in trial[test]}
                accepted[test] = Calibration(
                    trial[test], small.seconds, aliases, training=small.training
                )
                values[test] = now.values
                del untried[test]
            elif not untried[test] or (saves_nothing and trial[test] == sizes[test][0]):
                futile[test] = _futile(sizes[test], whole)
                del untried[test]
    if not accepted:
        return futile
    with pool.progress.stage(f"Running {plural(len(accepted), 'reduced test')} again"):
        again = _run_small(pool, {t: each.workload for t, each in accepted.items()}, options)
    found = {}
    for test in filter(accepted.__contains__, again.passes):
        second = again.footprints.of[Actor("test", test)].values
        steady, unsteady = reduce.steady_values(values[test], second)
        usable = structs.replace(accepted[test], values=steady, unsteady=tuple(unsteady))
        found[test] = usable if steady else _futile(sizes[test], recordings[test])
    return futile | found


def _can_pay(seconds: float, full: Results) -> bool:
    """Tests that take less than the start, and are a small part of the whole, save little."""
    whole = full.startup.seconds + sum(each.test.seconds for each in full.of.values())
    return seconds >= min(full.startup.seconds, _LEAST_SHARE * whole)


def _futile(sizes: list[Workload], full: Recording) -> Calibration:
    return Calibration({}, full.seconds, {}, tried=tuple(sizes))


def _was_futile(earlier: Calibration | None, sizes: list[Workload], full: Recording) -> bool:
    """A test that has become much slower is worth another search."""
    return bool(earlier and list(earlier.tried) == sizes and full.seconds < 2 * earlier.seconds)


def _in_turn(sizes: list[Workload], earlier: Calibration | None) -> list[Workload]:
    return sorted(sizes, key=lambda each: not earlier or each != earlier.workload)


def _next_trials(
    untried: Mapping[str, list[Workload]],
    sizes: Mapping[str, list[Workload]],
    recordings: Mapping[str, Recording],
    deadline: float,
) -> dict[str, Workload]:
    """A first trial is the likeliest to hold, so every test gets one before any gets a second."""
    trials, left = {}, deadline - time.monotonic()
    for test in sorted(untried, key=lambda test: len(sizes[test]) - len(untried[test])):
        if untried[test] and left > 0:
            trials[test] = untried[test].pop(0)
            left -= recordings[test].seconds
    return trials


def _run_small(pool: WorkerPool, workloads: Mapping[str, Workload], options: RunOptions) -> Results:
    recordings = [each for test, each in options.recordings.items() if test in workloads]
    limit = max(each.seconds for each in recordings) + _SLACK_SECONDS
    cases = [each.case for each in recordings]
    return run_tests(pool, cases, replace(options, time_limit=limit), workloads)


def _passed_as(knob: str, aliases: set[str]) -> tuple[str, ...]:
    pairs = (alias.split(" ", 1) for alias in aliases)
    return tuple(sorted({name.lower().strip("_") for each, name in pairs if each == knob}))
