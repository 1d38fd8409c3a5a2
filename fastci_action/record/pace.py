"""How much of the recorded time plain pytest would take. Tracing can triple it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fastci_action.evidence.model import Recording
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests

_SAMPLE_SHARE = 0.1  # of the suite's time
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 20.0


def measure_pace(
    pool: WorkerPool, recordings: Mapping[str, Recording], traced: Results, options: RunOptions
) -> float | None:
    """By a sample of the tests, untraced. Those too long for it count as recorded."""
    total = sum(each.seconds for each in recordings.values())
    allowance = min(max(_SAMPLE_SHARE * total, _LEAST_SECONDS), _MOST_SECONDS)
    short = [e for e in recordings.values() if e.outcome == "passed" and e.seconds <= allowance / 2]
    in_short = sum(each.seconds for each in short)
    if in_short < _LEAST_SECONDS or options.must_stop(traced):
        return None
    sample = _sample(short, allowance)
    options = replace(
        options.for_retry(),
        recordings=recordings,
        tracing=Tracing("nothing"),
        shows_tracebacks=False,
        may_fork=False,
        shares_starts=bool(pool.project.suite.launcher),
        is_shown=False,
        deadline=options.deadline,
    )
    with pool.progress.stage("Timing a sample of the tests without tracing"):
        trial = run_tests(pool, [each.case for each in sample], options)
    passed = (test for test in trial.passes if test in recordings)
    pairs = [(recordings[test].seconds, trial.of[test].test.seconds) for test in passed]
    if not pairs:
        return None
    ratio, startup = typical_ratio(pairs), min(trial.startup.seconds, traced.startup.seconds)
    if pool.shares_starts(options):  # as plain pytest's ranks do not
        startup = traced.startup.seconds
    plain = startup + total - in_short * (1 - ratio)
    return round(plain / (traced.startup.seconds + total), 3)


def typical_ratio(pairs: Sequence[tuple[float, float]]) -> float:
    """Of second to first, and at most 1.

    The median by weight, since in a sample other tests pay for imports and cold caches.
    """
    left = sum(before for before, _ in pairs) / 2
    for ratio, weight in sorted((after / before, before) for before, after in pairs if before):
        if (left := left - weight) <= 0:
            return min(ratio, 1)
    return 1


def _sample(recordings: Sequence[Recording], seconds: float) -> list[Recording]:
    """In their own order."""
    chosen = []
    for place in random.Random(0).sample(range(len(recordings)), len(recordings)):
        if recordings[place].seconds <= seconds:
            seconds -= recordings[place].seconds
            chosen.append(place)
    return [recordings[place] for place in sorted(chosen)]
