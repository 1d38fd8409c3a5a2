"""Runs side by side the tests that the evidence lets, each pytest on cores or GPUs of its own."""

from collections.abc import Mapping, Sequence
from threading import Event

from msgspec import structs

from fastci_action.evidence.model import Case, Evidence, Recording, Workload
from fastci_action.execute import packing
from fastci_action.execute.runner import Runner
from fastci_action.project.context import Project


def may_start_together(project: Project, evidence: Evidence) -> bool:
    snapshot = evidence.snapshot
    return not (project.suite.launcher or snapshot.uses_xdist or snapshot.startup_writes)


def run_side_by_side(
    project: Project,
    runner: Runner,
    evidence: Evidence,
    cases: Sequence[Case],
    workloads: Mapping[str, Workload],
) -> None:
    """Leaves without a result those that must run alone, or that fewer GPUs may have upset."""
    if not may_start_together(project, evidence):
        return
    recordings = {case.id: evidence.tests[case.id] for case in cases if case.id in evidence.tests}
    for test in recordings.keys() & workloads.keys():
        seconds = evidence.calibrations[test].seconds
        recordings[test] = structs.replace(recordings[test], seconds=seconds)
    on_gpus = any(each.real_gpus for each in recordings.values())
    slots = (
        packing.real_gpus(project.environment)
        if on_gpus and project.settings.jobs != 1
        else list(map(str, range(project.settings.jobs or packing.cores())))
    )
    width = _gpus if on_gpus else _cores
    jobs = packing.pack(cases, recordings, len(slots), width, evidence.snapshot.startup_seconds)
    if not jobs:
        return
    runner.dismiss()

    def run(job: packing.Job, own: list[str], stop: Event) -> None:
        if runner.must_stop:
            return
        threads = project.environment.get("OMP_NUM_THREADS", "1")
        part = runner.apart(stop)
        part.deadline, part.fail_fast = runner.deadline, runner.fail_fast
        part.variables = (
            {"CUDA_VISIBLE_DEVICES": ",".join(own)} if on_gpus else {"OMP_NUM_THREADS": threads}
        )
        part.run(job.cases, workloads)
        runner.pytest_cov = part.pytest_cov or runner.pytest_cov
        for test, result in part.results.items():
            if result.outcome == "failed" or (result.outcome == "passed" and not part.errors):
                runner.results[test] = result
        if runner.has_failed_fast:
            stop.set()

    packing.run_side_by_side(jobs, slots, run)


def _gpus(recording: Recording) -> int:
    return recording.real_gpus


def _cores(recording: Recording) -> int:
    return recording.processes
