"""Before a failure is blamed on the change: is it the base's, flaky, or FastCI's own doing?"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Event

from fastci_action.evidence.model import Blame, Case, Recording
from fastci_action.execute import packing
from fastci_action.execute.event_log import Result
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.execute.worker import Tracing

# For further failures, and again for earlier tests. The first failure's own file always runs.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
_ALLOWANCE_SHARE = 0.1  # of the suite
_COLLISION = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)


@dataclass(frozen=True)
class Finding:
    blame: Blame
    after: tuple[str, ...] | None = None  # for "order": the tests that it passed after


def confirm(
    failures: Sequence[str],
    cases: Sequence[Case],
    runner: Runner,
    progress: Progress,
    retries: bool,
) -> dict[str, Finding]:
    """Of the quickest to confirm, and at least one.

    A failure of order gets its pass as result. Showing that may bring other failures to light,
    which are then among the results and the findings too.
    """
    results, recordings = runner.results, runner.recordings
    known = {test: _known(results[test], runner) for test in failures}
    findings = {test: Finding(blame) for test, blame in known.items() if blame}
    doubted = sorted((t for t in failures if not known[t]), key=lambda t: results[t].test.seconds)
    if not doubted or not retries:
        return findings
    mode = results[doubted[0]].simulated
    doubted = [test for test in doubted if results[test].simulated == mode]
    lengths = {test: results[test].test.seconds for test in doubted}
    chosen = [doubted[0], *_within(doubted[1:], lengths, recordings)]
    peers = [case for case in cases if case.id in doubted or _runs_so(case, mode, runner)]
    earlier = _predecessors(chosen, peers, recordings, results)
    # A fixture's teardown may check what all of its tests did.
    ending = {f for t in chosen if results[t].test.in_teardown for f in results[t].test.fixtures}
    earlier |= {test for test, each in recordings.items() if ending.intersection(each.shared)}
    in_order = [case for case in peers if case.id in earlier or case.id in chosen]

    with progress.stage(f"Confirming {len(chosen)} failure(s), after the tests recorded before"):
        retried = _in_pytests_way(in_order, mode, runner, may_count=False)
        standing = {test for test in chosen if not _passed(retried.get(test))}
        findings |= dict.fromkeys(standing, Finding("change"))
        suspects = set(chosen) - standing if standing else set(doubted)
        repeated = _repeated(suspects, cases, runner)
        findings |= dict.fromkeys(suspects - repeated, Finding("flaky"))
    if not repeated:
        return findings

    # The order that failed one test may have spared another.
    last = max(
        place for place, case in enumerate(peers) if case.id in results or case.id in earlier
    )
    with progress.stage("Running the suite that far, in pytest's order", last + 1):
        whole = _in_pytests_way(peers[: last + 1], mode, runner, may_count=True)
    for test in repeated:
        findings[test] = Finding("change")
        if _passed(whole.get(test)):
            findings[test] = Finding("order", tuple(sorted(earlier - {test})))
            results[test] = whole[test]
    for test, result in whole.items():
        if result.outcome == "failed" and (test not in results or _passed(results[test])):
            results[test], findings[test] = result, Finding(_known(result, runner) or "change")
    return findings


def _passed(result: Result | None) -> bool:
    return bool(result and result.outcome == "passed")


def _known(result: Result, runner: Runner) -> Blame | None:
    """A diagnosis is never retried away, and a time-out would take as long again."""
    recording = runner.recordings.get(result.test.id)
    if recording and recording.outcome == "failed":
        return "base"
    return "change" if result.has_cluster_fault or result.timed_out else None


def _runs_so(case: Case, simulated: bool, runner: Runner) -> bool:
    known = runner.recordings.get(case.id)
    if known and known.outcome == "needs-gpu":
        return False
    return runner.is_simulated(case) == simulated or bool(known and known.passes_on_cpu)


def _retry(runner: Runner, simulated: bool, may_count: bool, stop: Event | None = None) -> Runner:
    retry = runner.apart(stop)
    retry.mode = simulated
    if not may_count:  # nothing of it is shown, and tracebacks take longer than small tests
        retry.options = ["--tb=no"]
        if retry.tracing.depth != "evidence":
            retry.tracing = Tracing("nothing")
    return retry


def _in_pytests_way(
    cases: Sequence[Case], simulated: bool, runner: Runner, may_count: bool
) -> dict[str, Result]:
    """Alone on the machine, and with every file of the suite imported."""
    retry = _retry(runner, simulated, may_count)
    retry.also_collected = None
    retry.run(cases, {})
    return retry.results


def _repeated(tests: Collection[str], cases: Sequence[Case], runner: Runner) -> set[str]:
    """Those that fail again when FastCI does as it did: the same order, the same neighbours."""
    by_id, results = {case.id: case for case in cases}, [runner.results[test] for test in tests]
    again = {r.test.id for r in results if r.variables and _COLLISION.search(r.test.message)}
    results = [each for each in results if each.test.id not in again]
    processes: dict[str, list[Result]] = defaultdict(list)
    for attempt in sorted(runner.attempts, key=lambda each: each.started_at):
        if attempt.test.id in by_id and any(_led_to(attempt, each) for each in results):
            processes[attempt.process].append(attempt)

    def replay(job: packing.Job, _slots: list[str], stop: Event) -> None:
        first = firsts[job]
        retry = _retry(runner, first.simulated, may_count=False, stop=stop)
        retry.variables = first.variables
        retry.run(job.cases, {})
        own = (each.test.id for each in results if each.process == first.process)
        again.update(test for test in own if not _passed(retry.results.get(test)))

    firsts = {}
    for process, attempts in processes.items():
        sequence = tuple(by_id[each.test.id] for each in attempts)
        width = 1 if attempts[0].variables else len(processes)
        firsts[packing.Job(sequence, width, frozenset([process]))] = attempts[0]
    if firsts:
        packing.run_side_by_side(list(firsts), [""] * len(firsts), replay)
    return again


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
    """Those of its file, the last to leave each piece of state, and then the nearest that fit."""
    place = {case.id: number for number, case in enumerate(cases)}
    seconds = {
        case.id: known.seconds
        for case in cases[: max(place[test] for test in chosen)]
        if (known := recordings.get(case.id))
        and known.outcome == "passed"
        and not (case.id in results and results[case.id].outcome == "failed")
    }
    first = place[chosen[0]]
    own = {case.id for case in cases[:first] if case.path == cases[first].path} & seconds.keys()
    leftovers = ((test, left) for test in seconds for left in recordings[test].leftovers)
    own.update(
        {(e.path, e.name): test for test, e in leftovers if not e.name.endswith("()")}.values()
    )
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
