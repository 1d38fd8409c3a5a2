"""Puts what was decided and what happened into a `Report`."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec.structs import replace

from fastci_action.compare.model import Comparison
from fastci_action.confirm.run import Run
from fastci_action.evidence.model import Case, Recording
from fastci_action.execute.results import Result, Results
from fastci_action.plan import Plan
from fastci_action.project.machine import cores
from fastci_action.report.model import Cost, Coverage, Entry, Reached, Report
from fastci_action.report.reach import Reach
from fastci_action.support import clock
from fastci_action.support.text import plural

_OLD_FAILURES = 'To pass despite tests that also fail on the base, set allow-failures = ["base"].'
_NONE_RAN = "The budget ran out before any test had run, so the change was not checked."
_MOST_TIMELINES = 30
_TELLING_SECONDS = 0.2


def build_report(run: Run, coverage: Coverage) -> Report:
    return _report(run.plan, coverage, run)


def report_of_plan(plan: Plan, coverage: Coverage) -> Report:
    return _report(plan, coverage, None)


def _report(plan: Plan, coverage: Coverage, run: Run | None) -> Report:
    entries = [_entry(plan, case, run) for case in plan.cases if plan.owns(case.id)]
    entries.sort(key=lambda entry: entry.sort_key)
    for place in [n for n, entry in enumerate(entries) if entry.timeline][_MOST_TIMELINES:]:
        entries[place] = replace(entries[place], timeline=())
    plotted = sorted(
        (n for n, e in enumerate(entries) if e.curve), key=lambda n: not entries[n].changes
    )
    for place in plotted[_MOST_TIMELINES:]:
        entries[place] = replace(entries[place], curve=())
    errors: Sequence[str] = ()
    reached: tuple[Reached, ...] = ()
    if run:
        reach = Reach(plan, run.results.footprints)
        suspects, reached = reach.suspects(entries), reach.reached(entries, coverage)
        entries = [replace(e, suspect=suspects[e.id]) if e.id in suspects else e for e in entries]
        errors = run.results.errors or [_NONE_RAN] * _are_all_deferred(entries)
    failures = {entry.id for entry in entries if entry.fails_the_run}
    has_old_failure = any(entry.fails_the_run and entry.blame == "base" for entry in entries)
    recorded = [each for test, each in plan.recordings.items() if plan.owns(test)]
    full_suite = cost_of((each.seconds, each.gpus or each.real_gpus) for each in recorded)
    snapshot = plan.evidence.snapshot if plan.evidence else None
    pace = (snapshot and snapshot.pace) or 1
    startup = round(snapshot.startup_seconds * pace, 3) if snapshot else 0.0
    # xdist's workers are taken to fill the machine, which claims the least saving.
    workers = cores() if snapshot and snapshot.uses_xdist else 1
    in_tests = full_suite.seconds * min(pace, _pace_here(entries)) / workers
    return Report(
        verdict="planned" if not run else "failed" if errors or failures else "passed",
        base=plan.change.base,
        head=plan.head,
        recorded_at=snapshot.commit if snapshot else None,
        evidence="none" if not plan.evidence else "stale" if plan.is_stale else "recent",
        shard=plan.share.shard if plan.share else None,
        simulated_gpus=plan.simulated_gpus,
        notes=(*plan.notes, *[_OLD_FAILURES] * has_old_failure, *_of_stand_ins(entries)),
        errors=tuple(errors),
        coverage=coverage,
        reached=reached,
        elapsed_seconds=clock.elapsed() if run else None,
        full_suite_seconds=round(startup + in_tests, 3) if plan.recordings else None,
        startup_seconds=startup,
        spent=spent_by(run.results, plan.recordings) if run else None,
        first_failure_seconds=first_failure_seconds(run.results, failures) if run else None,
        full_suite=full_suite if plan.recordings else None,
        tests=tuple(entries),
    )


def _of_stand_ins(entries: Sequence[Entry]) -> list[str]:
    counts = Counter(library for entry in entries for library in entry.simulated_libraries)
    uses = ", ".join(f"{name} in {plural(count, 'test')}" for name, count in sorted(counts.items()))
    return [f"FastCI's stand-ins, in plain torch, took the place of {uses}."] * bool(counts)


def _are_all_deferred(entries: Sequence[Entry]) -> bool:
    is_any_deferred = any(entry.outcome == "deferred" for entry in entries)
    return is_any_deferred and not any(entry.has_result for entry in entries)


def _pace_here(entries: Sequence[Entry]) -> float:
    """How long tests took in this run for each recorded second, on what may be a faster machine."""
    compared = [entry for entry in entries if entry.is_comparable]
    recorded = sum(entry.base_seconds or 0 for entry in compared)
    if recorded < _TELLING_SECONDS:
        return 1
    return min(sum(entry.seconds or 0 for entry in compared) / recorded, 1)


def _entry(plan: Plan, case: Case, run: Run | None) -> Entry:
    test = case.id
    recording, reasons = plan.recordings.get(test), plan.reasons.get(test)
    entry = Entry(
        id=test,
        decision="unaffected",
        reason="nothing that it ran or read has changed",
        base_outcome=recording.outcome if recording else None,
        base_seconds=round(recording.seconds, 3) if recording else None,
        base_communication=recording.communication if recording else None,
        base_peak_gpu_bytes=recording.peak_gpu_bytes if recording else None,
        escapes=plan.history[test].escapes if test in plan.history else 0,
    )
    if not reasons:
        return entry
    cause = reasons[0].cause
    entry = replace(
        entry,
        decision="pruned" if test in plan.stand_ins else "run",
        reason=reasons[0].text,
        changed=cause.name if cause else None,
        evidence_path=(str(cause), *cause.trail) if cause else (),
        location=case.path,
        stand_in=plan.stand_ins.get(test),
        risk=plan.risks[test].score,
        risk_factors=plan.risks[test].factors,
        workload=plan.workloads.get(test, {}),
    )
    if plan.is_stuck(test):
        return replace(entry, outcome="needs-gpu")
    if test in plan.over_budget:
        return replace(entry, outcome="deferred", message="over the budget", workload={})
    if not run or test in plan.stand_ins:
        return entry
    results = run.results.of
    if test in run.unreached:
        why = "after a failure" if run.options.has_failed_fast(run.results) else "over the budget"
        return replace(entry, outcome="deferred", message=why, workload={})
    if test not in results:
        return replace(entry, outcome="missing", message="pytest gave no result for this test")
    result = results[test]
    comparison = run.comparisons[test] if result.is_compared else Comparison()
    return replace(
        entry,
        outcome=result.outcome,
        blame=run.findings[test].blame if test in run.findings else None,
        allowed=test in run.options.tolerated,
        escaped=test in run.escaped,
        seconds=round(result.test.seconds, 3),
        simulated=result.simulated and result.activity.gpus > 0,
        gpus=result.activity.gpus,
        simulated_libraries=result.activity.libraries,
        without_gpus=bool(plan.simulated_gpus) and not result.simulated,
        simulated_failure=result.simulated_failure,
        message=result.test.message,
        output=result.test.output,
        # A test may let a rank crash on purpose, and pass.
        diagnoses=result.activity.diagnoses if result.outcome == "failed" else (),
        known_diagnoses=comparison.known_faults,
        changes=comparison.changes,
        numerics=comparison.numerics,
        curve=comparison.curve,
        communication=result.activity.communication,
        timeline=result.activity.timeline,
        peak_gpu_bytes=result.test.peak_gpu_bytes,
    )


def spent_by(results: Results, recordings: Mapping[str, Recording]) -> Cost:
    def gpus(result: Result) -> int:
        recording = recordings.get(result.test.id)
        return result.activity.gpus or (recording.real_gpus if recording else 0)

    return cost_of((each.test.seconds, gpus(each)) for each in results.attempts)


def first_failure_seconds(results: Results, failures: Container[str]) -> float | None:
    failed = [each for each in results.attempts if each.outcome == "failed"]
    ends = [each.started_at + each.test.seconds for each in failed if each.test.id in failures]
    return round(min(ends) - min(each.started_at for each in results.attempts), 3) if ends else None


def cost_of(runs: Iterable[tuple[float, int]]) -> Cost:
    seconds = gpu_seconds = 0.0
    for duration, gpus in runs:
        seconds, gpu_seconds = seconds + duration, gpu_seconds + duration * gpus
    return Cost(round(seconds, 3), round(gpu_seconds, 3))
