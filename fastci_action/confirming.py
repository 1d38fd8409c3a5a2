"""Before a failure is blamed on the change: is it the base's, flaky, or owed to the order?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fastci_action.evidence.model import Blame, Case, Recording
from fastci_action.execute.runner import Runner
from fastci_action.execute.session import Tracing
from fastci_action.execute.transcript import Result
from fastci_action.report.progress import Progress

# For further failures, and again for earlier tests. The first failure's own file always runs.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
_ALLOWANCE_SHARE = 0.1  # of the suite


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
    """Of the quickest to confirm, and at least one. A failure of order gets its pass as result."""
    results, recordings = runner.results, runner.recordings
    known = {test: _known(results[test], runner) for test in failures}
    findings = {test: Finding(blame) for test, blame in known.items() if blame}
    doubted = sorted((t for t in failures if not known[t]), key=lambda t: results[t].test.seconds)
    if not doubted or not retries:
        return findings
    lengths = {test: results[test].test.seconds for test in doubted}
    chosen = [doubted[0], *_within(doubted[1:], lengths, recordings)]
    earlier = _predecessors(chosen, cases, recordings, results)
    in_order = [case for case in cases if case.id in earlier or case.id in chosen]

    def retried(tests: Sequence[Case], may_count: bool = False) -> Runner:
        retry = runner.apart()
        if retry.tracing.depth != "evidence":  # only a pass that stands adds to the coverage
            retry.tracing = Tracing("evidence" if may_count else "nothing")
        retry.options = ["--tb=no"]  # none is shown, and they take longer than small tests
        retry.run(tests, {})
        return retry

    def passes(tests: Sequence[Case], test: str, may_count: bool = False) -> bool:
        retry = retried(tests, may_count)
        return test in retry.results and retry.results[test].outcome == "passed"

    with progress.stage(f"Confirming {len(chosen)} failure(s), after the tests recorded before"):
        retry = retried(in_order, may_count=any(results[test].had_neighbours for test in chosen))
        for test in chosen:
            if test not in retry.results or retry.results[test].outcome != "passed":
                findings[test] = Finding("change")
                continue
            good = in_order[: [case.id for case in in_order].index(test) + 1]
            bad = _as_first_run(test, cases, runner)
            if results[test].had_neighbours or (
                bad != good and not passes(bad, test) and passes(good, test, may_count=True)
            ):
                findings[test] = Finding("order", tuple(case.id for case in good[:-1]))
                results[test] = retry.results[test]
            else:
                findings[test] = Finding("flaky")
    return findings


def _known(result: Result, runner: Runner) -> Blame | None:
    """A diagnosis is never retried away, and a time-out would take as long again."""
    recording = runner.recordings.get(result.test.id)
    if recording and recording.outcome == "failed":
        return "base"
    is_final = result.has_cluster_fault or result.test.seconds >= runner.time_limit
    return "change" if is_final else None


def _predecessors(
    chosen: Sequence[str],
    cases: Sequence[Case],
    recordings: Mapping[str, Recording],
    results: Mapping[str, Result],
) -> set[str]:
    place = {case.id: number for number, case in enumerate(cases)}
    is_simulated = results[chosen[0]].simulated
    seconds = {
        case.id: known.seconds
        for case in cases[: max(place[test] for test in chosen)]
        if (known := recordings.get(case.id))
        and known.outcome == "passed"
        and known.simulated == is_simulated
        and not (case.id in results and results[case.id].outcome == "failed")
    }
    first = place[chosen[0]]
    own = {case.id for case in cases[:first] if case.path == cases[first].path} & seconds.keys()
    others = (test for test in reversed(seconds) if test not in own)
    return own.union(_within(others, seconds, recordings))


def _as_first_run(test: str, cases: Sequence[Case], runner: Runner) -> list[Case]:
    """It, after the tests that had run just before it failed."""
    failed_at = runner.results[test].started_at
    before = sorted(runner.attempts, key=lambda each: -each.started_at)
    seconds = {each.test.id: each.test.seconds for each in before if each.started_at < failed_at}
    by_id = {case.id: case for case in cases}
    fitting = _within(seconds, seconds, runner.recordings)
    nearest = [each for each in fitting if each != test and each in by_id]
    return [by_id[each] for each in (*reversed(nearest), test)]


def _within(
    tests: Iterable[str], seconds: Mapping[str, float], recordings: Mapping[str, Recording]
) -> Iterator[str]:
    share = _ALLOWANCE_SHARE * sum(each.seconds for each in recordings.values())
    left = min(max(share, _LEAST_SECONDS), _MOST_SECONDS)
    for test in tests:
        if seconds[test] <= left:
            left -= seconds[test]
            yield test
