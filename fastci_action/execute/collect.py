"""Which tests there are, with simulated GPUs and, where those hide some, without."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import msgspec

from fastci_action.change import ChangeAnalysis
from fastci_action.errors import UserError
from fastci_action.evidence.model import Case, Evidence, Recording, package_path
from fastci_action.execute import needs_gpu
from fastci_action.execute.batch import Batch, Request
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.project.context import Project
from fastci_action.project.machine import cores

_ADVICE = "Make `python -m pytest --collect-only` pass."


@dataclass(frozen=True)
class Collection:
    cases: Sequence[Case]
    results: Results = field(default_factory=Results)  # its errors, and what the imports ran
    skipped_files: frozenset[str] = frozenset()
    broken_files: frozenset[str] = frozenset()  # an error, or fine the other way
    is_fresh: bool = True  # or else it is the recorded list


def current_tests(pool: WorkerPool, analysis: ChangeAnalysis, options: RunOptions) -> Collection:
    """The recorded tests, unless only pytest can tell."""
    project, evidence = pool.project, analysis.evidence
    cases = [recording.case for recording in analysis.recordings.values()]
    is_partial = bool(evidence and evidence.snapshot.is_partial)
    has_list = any(each.startswith("@") for each in project.suite.pytest_args)  # it may change
    if not (analysis.impact.needs_collection or is_partial or has_list):
        return Collection(cases, is_fresh=False)
    expects_cpu_only = is_partial or any(case.is_cpu_only for case in cases)
    # An import may take another way without GPUs.
    ran_on_cpu = any(map(_ran_on_cpu, analysis.recordings.values()))
    may_differ = analysis.impact.awaits_collection and ran_on_cpu
    if expects_cpu_only or (may_differ and evidence and evidence.uses[package_path("torch")]):
        get_ready_without_gpus(pool, evidence, options)
    collection = collect(pool, options, expects_cpu_only, may_differ)
    if not collection.cases and not collection.results.errors:
        raise no_tests(project)
    return collection


def get_ready_without_gpus(
    pool: WorkerPool, evidence: Evidence | None, options: RunOptions
) -> None:
    """On a spare core, while pytest starts with them."""
    project = pool.project
    is_safe = bool(evidence and may_start_together(project, evidence))
    if project.may_fall_back and is_safe and (project.settings.jobs or cores()) > 1:
        pool.start_collecting(options, simulated=False)


def collect(
    pool: WorkerPool, options: RunOptions, expects_cpu_only: bool = True, may_differ: bool = False
) -> Collection:
    """pytest then waits in the pool, to run some of them."""
    with pool.progress.stage("Collecting tests"):
        batches = [collect_once(pool, options, bool(pool.project.suite.simulated_gpus))]
        first = batches[0]
        expects_cpu_only |= may_differ and first.has_torch
        may_hide_tests = expects_cpu_only or first.skipped_files or first.broken or first.problem
        if pool.project.may_fall_back and may_hide_tests and not _is_newly_broken(first, options):
            batches.append(collect_once(pool, options, simulated=False))
    results = reduce(Results.then, (each.results for each in batches))
    return collection_of(batches, results, options.recordings)


def _is_newly_broken(batch: Batch, options: RunOptions) -> bool:
    """In a conftest or in files that collected on the base, and not for want of a real GPU."""
    recorded = {each.case.path for each in options.recordings.values() if each.simulated}
    is_limited = any(map(needs_gpu.stops_collection, batch.broken.values()))
    if batch.problem and not batch.cases and not batch.broken:
        return bool(recorded) and not needs_gpu.stops_collection(batch.problem)
    return bool(batch.broken) and recorded.issuperset(batch.broken) and not is_limited


def collect_once(pool: WorkerPool, options: RunOptions, simulated: bool) -> Batch:
    batch = pool.run(Request(waits=True), options, simulated)
    if batch.was_interrupted:
        raise KeyboardInterrupt
    return batch


def collection_of(
    batches: Sequence[Batch], results: Results, recordings: Mapping[str, Recording]
) -> Collection:
    """One that sees GPUs comes first. Without them, a file for GPUs need not collect."""
    first, last, errors = batches[0], batches[-1], []
    is_limited = len(batches) > 1 and not last.problem and needs_gpu.stops_collection(first.problem)
    if first.problem and not is_limited:
        title, _, output = first.problem.partition("\n")
        errors.append(f"{title}{'' if first.cases else f' {_ADVICE}'}\n{output}")
    usable = [each for each in batches if each.cases or not each.problem]
    ran_on_cpu = {each.case.path for each in recordings.values() if _ran_on_cpu(each)}
    broken = {name: output for each in usable for name, output in each.broken.items()}
    for name, output in broken.items():
        with_gpus = first.broken.get(name)
        if all(name in each.broken for each in usable) or (
            not needs_gpu.stops_collection(with_gpus) if with_gpus else name in ran_on_cpu
        ):
            errors.append(does_not_collect(name, output))
    cases = dict(first.cases)
    for case in (case for batch in batches[1:] for case in batch.cases.values()):
        cases.setdefault(case.id, msgspec.structs.replace(case, is_cpu_only=True))
    skipped = frozenset(first.skipped_files).intersection(last.skipped_files)
    return Collection([*cases.values()], results.with_errors(*errors), skipped, frozenset(broken))


def _ran_on_cpu(recording: Recording) -> bool:
    return recording.passes_on_cpu or (recording.outcome == "passed" and not recording.simulated)


def may_start_together(project: Project, evidence: Evidence) -> bool:
    snapshot = evidence.snapshot
    return not (project.suite.launcher or snapshot.uses_xdist or snapshot.startup_writes)


def does_not_collect(name: str, output: str) -> str:
    return f"pytest cannot collect {name or 'the suite'}. {_ADVICE}\n{output}"


def no_tests(project: Project) -> UserError:
    command = shlex.join(["pytest", *project.suite.pytest_args])
    return UserError(f"`{command}` finds no test here. Pass pytest's arguments after --.")
