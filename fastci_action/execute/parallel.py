"""Runs in parallel the tests that the evidence lets, each pytest on cores or GPUs of its own."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from threading import Event

from msgspec import structs

from fastci_action.evidence.model import Case, Evidence, Recording, Workload
from fastci_action.execute import packing
from fastci_action.execute.collect import may_start_together
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests
from fastci_action.project import machine
from fastci_action.source.diff import Diff

_GPU_COUNT = re.compile(r"device_count|world_size|gpus|visible_devices|nproc", re.IGNORECASE)


def may_count_gpus(diffs: Iterable[Diff]) -> bool:
    """Then a test may use more of them than it did on the base."""
    statements = (each for diff in diffs for edit in diff.edits for each in edit.new_statements)
    return any(_GPU_COUNT.search(" ".join(each.names + each.attributes)) for each in statements)


def run_in_parallel(
    pool: WorkerPool,
    cases: Sequence[Case],
    options: RunOptions,
    workloads: Mapping[str, Workload],
    evidence: Evidence,
) -> Results:
    """Leaves without a result those that must run alone, or that fewer GPUs may have upset."""
    project = pool.project
    if not may_start_together(project, evidence):
        return Results()
    recordings = {case.id: evidence.tests[case.id] for case in cases if case.id in evidence.tests}
    for test in recordings.keys() & workloads.keys():
        seconds = evidence.calibrations[test].seconds
        recordings[test] = structs.replace(recordings[test], seconds=seconds)
    on_gpus = any(each.real_gpus for each in recordings.values())
    if on_gpus and project.settings.jobs < 2:  # tests may count on having all of them
        return Results()
    cores = list(map(str, range(project.settings.jobs or machine.cores())))
    slots = machine.real_gpus(project.environment) if on_gpus else cores
    width = _gpus if on_gpus else _cores
    jobs = packing.pack(cases, recordings, len(slots), width, evidence.snapshot.startup_seconds)
    if not jobs:
        return Results()
    parts = [pool.release()]
    threads = project.environment.get("OMP_NUM_THREADS", "1")

    def run(job: packing.Job, own: list[str], stop: Event) -> None:
        if any(map(options.must_stop, parts)):
            return
        variables = (
            {"CUDA_VISIBLE_DEVICES": ",".join(own)} if on_gpus else {"OMP_NUM_THREADS": threads}
        )
        own_options = replace(options, variables=variables, cancelled=stop)
        part = run_tests(pool, job.cases, own_options, workloads)
        conclusive = {*part.failures, *(() if part.errors else part.passes)}
        parts.append(replace(part.without(part.of.keys() - conclusive), errors=()))
        if options.has_failed_fast(part):
            stop.set()

    packing.run_jobs(jobs, slots, run)
    return reduce(Results.then, parts)


def _gpus(recording: Recording) -> int:
    return recording.real_gpus


def _cores(recording: Recording) -> int:
    return recording.processes
