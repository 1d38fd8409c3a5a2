"""Turns what a recording saw into evidence, and stores it."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from fastci_action.change import variables
from fastci_action.change.inputs import Inputs
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Calibration, Evidence, PytestCov, Recording, Snapshot
from fastci_action.evidence.store import Store
from fastci_action.execute.runner import Runner
from fastci_action.project.context import Project
from fastci_action.record.sources import Reading
from fastci_action.report import coverage_delta
from fastci_action.select.model import VARIABLE


class Startup(NamedTuple):
    """What pytest does before its first test."""

    seconds: float
    uses_xdist: bool
    writes: bool
    pytest_cov: PytestCov | None
    stateful_files: frozenset[str]


def startup_of(
    runner: Runner, footprints: Footprints, before: Snapshot | None, is_whole: bool
) -> Startup:
    """What this recording did not see is carried over from the one `before`."""
    starts = (footprints.of[a] for a in footprints.of if a.kind in ("session", "import"))
    writes, files = any(each.writes_shared for each in starts), frozenset(runner.stateful_files)
    if before and not is_whole:
        writes, files = writes or before.startup_writes, files | before.stateful_files
    seen = runner if runner.results or not before else before
    seconds = runner.startup_seconds or (before.startup_seconds if before else 0)
    return Startup(seconds, seen.uses_xdist, writes, seen.pytest_cov, files)


def evidence_of(
    project: Project,
    reading: Reading,
    footprints: Footprints,
    tests: Mapping[str, Recording],
    calibrations: Mapping[str, Calibration],
    startup: Startup,
    is_partial: bool,
) -> Evidence:
    uses, calls = footprints.edges_within(reading.sources.keys())
    registered = {module for modules in reading.packages.values() for module in modules}
    inputs = Inputs(project).fingerprints(uses, registered, reading.earlier_inputs, reading.began)
    uses = {path: each for path, each in uses.items() if path in inputs or path[:1] != "/"}
    calls = {path: each for path, each in calls.items() if path in inputs or path[:1] != "/"}
    sources = reading.sources.values()
    scanned = variables.sought_by_scans(sources, uses) if f"{VARIABLE}*" in uses else ()
    names = variables.named_in(sources) | variables.read_in(uses)
    seal = project.repository.vault.seal
    snapshot = Snapshot(
        commit=project.repository.head,
        time=time.time(),
        is_partial=is_partial,
        packages=reading.packages,
        variables=variables.Variables(project).fingerprints(names, scanned),
        files=project.files | {path: seal(project.files[path]) for path in reading.uncommitted},
        binary=reading.binary,
        resident=frozenset(footprints.resident),
        coverage={
            path: coverage_delta.score(countable, coverage_delta.lines_run(uses.get(path, ())))
            for path, countable in reading.countables.items()
        },
        startup_seconds=startup.seconds,
        uses_xdist=startup.uses_xdist,
        startup_writes=startup.writes,
        pytest_cov=startup.pytest_cov,
        stateful_files=startup.stateful_files,
        inputs=inputs,
        scanned=scanned,
        is_sealed=True,
    )
    return Evidence(snapshot, tests, calibrations, uses, calls)


def save(project: Project, store: Store, reading: Reading, evidence: Evidence) -> None:
    kept = reading.sources | reading.packaging
    repository, hashes = project.repository, evidence.snapshot.files
    repository.vault.keep({hashes[path]: kept[path] for path in reading.uncommitted & kept.keys()})
    sources = {hashes[path]: kept[path] for path in kept.keys() - reading.uncommitted}
    store.save(evidence, sources, reading.outlines, project.outline_version, repository.hashes_at)
