"""Before a failure is blamed on the change: is it the base's, flaky, or FastCI's own doing?"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from threading import Event

from fastci_action.evidence.model import Blame, Case, Recording
from fastci_action.execute import packing
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Result, Results
from fastci_action.execute.run import is_simulated, run_tests
from fastci_action.execute.tracebacks import first_line
from fastci_action.project.context import Project
from fastci_action.shared_state.timeline import State
from fastci_action.support.text import plural

# For further failures, and again for earlier tests. Each function of the first one's file runs.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
_ALLOWANCE_SHARE = 0.1  # of the suite
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
_COLLISION = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)


@dataclass(frozen=True)
class Finding:
    blame: Blame
    after: tuple[str, ...] | None = None  # for "order": the tests that it passed after


def confirm(
    pool: WorkerPool,
    cases: Sequence[Case],
    results: Results,
    options: RunOptions,
    judged: Mapping[str, Finding],
    deadline: float = math.inf,
    is_whole: bool = False,
) -> tuple[Results, dict[str, Finding]]:
    """Adds to those `judged` until one is confirmed: the run fails then, whatever the others are.

    A failure of order gets its pass as result. Showing that may bring other failures to light,
    which are then among the results and the findings too. There is none in a run that `is_whole`.
    """
    findings, tests = dict(judged), {case.id for case in cases}
    allowed = () if options.is_recording else pool.project.settings.allow_failures
    while time.monotonic() < deadline and (
        failures := [test for test in results.failures if test in tests and test not in findings]
    ):
        results, found = _confirm_quickest(pool, failures, cases, results, options, is_whole)
        findings |= found
        is_red = any(findings[t].blame not in allowed for t in results.failures if t in findings)
        # Where order was to blame for one failure, it is likely to be for others.
        if not found or (is_red and all(each.blame != "order" for each in found.values())):
            break
    return results, findings


def _confirm_quickest(
    pool: WorkerPool,
    failures: Sequence[str],
    cases: Sequence[Case],
    results: Results,
    options: RunOptions,
    is_whole: bool,
) -> tuple[Results, dict[str, Finding]]:
    """And at least one."""
    first, recordings = results.of, options.recordings
    known = {test: _known(first[test], recordings) for test in failures}
    findings = {test: Finding(blame) for test, blame in known.items() if blame}
    doubted = [test for test in failures if not known[test]]
    doubted.sort(key=lambda test: (first[test].is_forked, first[test].test.seconds))
    if not doubted or not pool.project.settings.confirm:
        return results, findings
    options = options.for_retry()
    mode, is_forked = first[doubted[0]].simulated, first[doubted[0]].is_forked
    alike = (t for t in doubted if (first[t].simulated, first[t].is_forked) == (mode, is_forked))
    lengths = {test: first[test].test.seconds for test in alike}
    chosen = [doubted[0], *_within(list(lengths)[1:], lengths, recordings)]
    if is_whole:
        retry, confirmed = _alone(pool, [c for c in cases if c.id in chosen], first, options)
        results = results.with_retry(retry)
        if confirmed:
            return results, findings | dict.fromkeys(confirmed, Finding("change"))
    peers = [c for c in cases if c.id in lengths or _runs_so(c, mode, pool.project, options)]
    earlier = _predecessors(chosen, peers, recordings, first)
    # A fixture's teardown may check what all of its tests did.
    ending = {f for t in chosen if first[t].test.in_teardown for f in first[t].test.fixtures}
    earlier |= {test for test, each in recordings.items() if ending.intersection(each.shared)}
    in_order = [case for case in peers if case.id in earlier or case.id in chosen]
    # Alone on the machine, and with every file of the suite imported.
    as_pytest = replace(options, simulated=mode, also_collected=None)

    title = f"Confirming {plural(len(chosen), 'failure')}, after the tests recorded before"
    with pool.progress.stage(title):
        retry = _retry(pool, in_order, [first[test] for test in chosen], _unreported(as_pytest))
        confirmed = set(chosen).difference(retry.passes)
        suspects = set(chosen) - confirmed if confirmed else set(lengths)
        repeated, replay = _replay(pool, suspects, cases, results, options)
    results = results.with_retry(retry.then(replay))
    findings |= dict.fromkeys(confirmed, Finding("change"))
    findings |= dict.fromkeys(suspects - repeated, Finding("flaky"))
    if not repeated:
        return results, findings

    # The order that failed one test may have spared another.
    last = max(place for place, case in enumerate(peers) if case.id in first or case.id in earlier)
    with pool.progress.stage("Running the suite that far, in pytest's order", last + 1):
        whole = run_tests(
            pool, peers[: last + 1], replace(as_pytest, may_fork=False, shares_starts=False)
        )
    of_order = repeated.intersection(whole.passes)
    hidden = [t for t in whole.failures if t not in first or first[t].outcome == "passed"]
    findings |= dict.fromkeys(repeated, Finding("change"))
    findings |= {test: Finding("order", tuple(sorted(earlier - {test}))) for test in of_order}
    findings |= {test: Finding(_known(whole.of[test], recordings) or "change") for test in hidden}
    return results.with_retry(whole, accepted=[*of_order, *hidden]), findings


def _alone(
    pool: WorkerPool, cases: Sequence[Case], first: Mapping[str, Result], options: RunOptions
) -> tuple[Results, set[str]]:
    """With those that fail in the same words, as no want of earlier tests would make them."""
    failures = [first[case.id] for case in cases]
    options = _unreported(replace(options, simulated=failures[0].simulated))
    with pool.progress.stage(f"Confirming {plural(len(cases), 'failure')}"):
        retry = _retry(pool, cases, failures, options)
    again = (test for test in retry.failures if test in first)
    return retry, {test for test in again if _words(retry.of[test]) == _words(first[test])}


def _retry(
    pool: WorkerPool, cases: Sequence[Case], failures: Sequence[Result], options: RunOptions
) -> Results:
    """A fork confirms only what a new interpreter has shown, and only by failing in its words.

    It has that one's hash seed, and so may repeat a failure that is flaky.
    """
    is_flaky_allowed = "flaky" in pool.project.settings.allow_failures
    may_fork = not is_flaky_allowed and not any(each.is_forked for each in failures)
    retry = run_tests(pool, cases, replace(options, may_fork=may_fork))
    pairs = ((each, retry.of.get(each.test.id)) for each in failures)
    if not any(each.is_forked for each in retry.attempts) or all(
        again and (again.outcome == "passed" or _words(again) == _words(first))
        for first, again in pairs
    ):
        return retry
    return retry.then(run_tests(pool, cases, replace(options, may_fork=False)))


def _words(result: Result) -> str:
    return _NUMBER.sub("", first_line(result.test.message))


def _known(result: Result, recordings: Mapping[str, Recording]) -> Blame | None:
    """A diagnosis is never retried away, and a time-out would take as long again."""
    recording = recordings.get(result.test.id)
    if recording and recording.outcome == "failed":
        return "base"
    timed_out_alone = result.timed_out and not result.variables
    return "change" if result.has_cluster_fault or timed_out_alone else None


def _runs_so(case: Case, simulated: bool, project: Project, options: RunOptions) -> bool:
    known = options.recordings.get(case.id)
    if known and known.outcome == "needs-gpu":
        return False
    return is_simulated(case, project, options) == simulated or bool(known and known.passes_on_cpu)


def _unreported(options: RunOptions) -> RunOptions:
    """For a retry whose output nobody reads. Tracebacks take longer than small tests."""
    tracing = options.tracing if options.tracing.depth == "evidence" else Tracing("nothing")
    return replace(options, tracing=tracing, shows_tracebacks=False)


def _replay(
    pool: WorkerPool,
    tests: Collection[str],
    cases: Sequence[Case],
    results: Results,
    options: RunOptions,
) -> tuple[set[str], Results]:
    """Those that fail again when FastCI does as it did: the same order, the same neighbours."""
    by_id, failures = {case.id: case for case in cases}, [results.of[test] for test in tests]
    again = {f.test.id for f in failures if f.variables and _COLLISION.search(f.test.message)}
    failures = [each for each in failures if each.test.id not in again]
    processes: dict[str, list[Result]] = defaultdict(list)
    for attempt in sorted(results.attempts, key=lambda each: each.started_at):
        if attempt.test.id in by_id and any(_led_to(attempt, each) for each in failures):
            processes[attempt.process].append(attempt)
    firsts, replays = {}, [Results()]
    for process, attempts in processes.items():
        sequence = tuple(by_id[each.test.id] for each in attempts)
        width = 1 if attempts[0].variables else len(processes)
        firsts[packing.Job(sequence, width, frozenset([process]))] = attempts[0]

    def replay(job: packing.Job, _slots: list[str], stop: Event) -> None:
        first = firsts[job]
        same = replace(
            options, simulated=first.simulated, variables=first.variables, may_fork=first.is_forked
        )
        retry = run_tests(pool, job.cases, replace(_unreported(same), cancelled=stop))
        replays.append(retry)
        own = {each.test.id for each in failures if each.process == first.process}
        again.update(own.difference(retry.passes))

    if firsts:
        packing.run_jobs(list(firsts), [""] * len(firsts), replay)
    return again, reduce(Results.then, replays)


def _led_to(attempt: Result, failure: Result) -> bool:
    """Whether it ran before the failure had ended, in its process or beside it."""
    is_near = attempt.process == failure.process or bool(attempt.variables and failure.variables)
    return is_near and attempt.started_at <= failure.started_at + failure.test.seconds


def _predecessors(
    chosen: Sequence[str],
    cases: Sequence[Case],
    recordings: Mapping[str, Recording],
    results: Mapping[str, Result],
) -> set[str]:
    """Each function of its file, the last to leave each piece of state, then the nearest that fit.

    Of a function's cases, the first and the last stand for the others.
    """
    place = {case.id: number for number, case in enumerate(cases)}
    seconds = {
        case.id: known.seconds
        for case in cases[: max(place[test] for test in chosen)]
        if (known := recordings.get(case.id))
        and known.outcome == "passed"
        and not (case.id in results and results[case.id].outcome == "failed")
    }
    first = place[chosen[0]]
    in_file = [c.id for c in cases[:first] if c.path == cases[first].path and c.id in seconds]
    ends = ({test.partition("[")[0]: test for test in each} for each in (in_file, in_file[::-1]))
    own = {test for each in ends for test in each.values()}
    leftovers = ((test, left) for test in seconds for left in recordings[test].leftovers)
    last = {State(left.path, left.name): test for test, left in leftovers}
    own.update(test for state, test in last.items() if not state.is_cache)
    others = (test for test in reversed(seconds) if test not in own)
    return own.union(_within(others, seconds, recordings))


def _within(
    tests: Iterable[str], seconds: Mapping[str, float], recordings: Mapping[str, Recording]
) -> Iterator[str]:
    share = _ALLOWANCE_SHARE * sum(each.seconds for each in recordings.values())
    left = min(max(share, _LEAST_SECONDS), _MOST_SECONDS)
    for test in tests:
        if seconds[test] <= left:
            left -= seconds[test]
            yield test
