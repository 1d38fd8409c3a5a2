"""Turns what a recording saw into evidence, and stores it."""

import time
from collections.abc import Mapping
from dataclasses import replace

from fastci_action.change import variables
from fastci_action.change.inputs import Inputs
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Calibration, Evidence, Recording, Snapshot
from fastci_action.evidence.store import Store
from fastci_action.execute.results import Startup
from fastci_action.project.context import Project
from fastci_action.record.run import RecordRun
from fastci_action.record.sources import Sources
from fastci_action.report import coverage_delta
from fastci_action.select.model import VARIABLE


def evidence_of(
    project: Project,
    sources: Sources,
    run: RecordRun,
    footprints: Footprints,
    tests: Mapping[str, Recording],
    calibrations: Mapping[str, Calibration],
    is_partial: bool,
) -> Evidence:
    startup, writes = _startup_of(run, footprints)
    uses, calls = footprints.edges_within(sources.python.keys())
    registered = {module for modules in sources.packages.values() for module in modules}
    inputs = Inputs(project).fingerprints(uses, registered, sources.earlier_inputs, sources.began)
    uses = {path: each for path, each in uses.items() if path in inputs or path[:1] != "/"}
    calls = {path: each for path, each in calls.items() if path in inputs or path[:1] != "/"}
    texts = sources.python.values()
    scanned = variables.sought_by_scans(texts, uses) if f"{VARIABLE}*" in uses else ()
    names = variables.named_in(texts) | variables.read_in(uses)
    seal = project.repository.vault.seal
    snapshot = Snapshot(
        commit=project.repository.head,
        time=time.time(),
        is_partial=is_partial,
        packages=sources.packages,
        variables=variables.Variables(project).fingerprints(names, scanned),
        files=project.files | {path: seal(project.files[path]) for path in sources.uncommitted},
        binary=sources.binary,
        resident=frozenset(footprints.resident),
        coverage={
            path: coverage_delta.score(statements, coverage_delta.lines_run(uses.get(path, ())))
            for path, statements in sources.statements.items()
        },
        startup_seconds=startup.seconds,
        uses_xdist=startup.uses_xdist,
        startup_writes=writes,
        pytest_cov=startup.pytest_cov,
        stateful_files=startup.stateful_files,
        inputs=inputs,
        scanned=scanned,
        is_sealed=True,
        pace=run.pace,
    )
    return Evidence(snapshot, tests, calibrations, uses, calls)


def _startup_of(run: RecordRun, footprints: Footprints) -> tuple[Startup, bool]:
    """And whether it writes files. What this recording did not see is carried over."""
    starts = (footprints.of[a] for a in footprints.of if a.kind in ("session", "import"))
    startup, writes = run.results.startup, any(each.writes_shared for each in starts)
    if not run.analysis.evidence:
        return startup, writes
    before = run.analysis.evidence.snapshot
    startup = replace(startup, seconds=startup.seconds or before.startup_seconds)
    if not run.results.of:
        startup = replace(startup, uses_xdist=before.uses_xdist, pytest_cov=before.pytest_cov)
    if run.starts_afresh:
        return startup, writes
    files = startup.stateful_files | before.stateful_files
    return replace(startup, stateful_files=files), writes or before.startup_writes


def save(project: Project, store: Store, sources: Sources, evidence: Evidence) -> None:
    kept = sources.python | sources.packaging
    repository, hashes = project.repository, evidence.snapshot.files
    repository.vault.keep({hashes[path]: kept[path] for path in sources.uncommitted & kept.keys()})
    texts = {hashes[path]: kept[path] for path in kept.keys() - sources.uncommitted}
    outlines = sources.outlines([path for path in evidence.uses if path in sources.python])
    store.save(evidence, texts, outlines, project.outline_version, repository.hashes_at)
