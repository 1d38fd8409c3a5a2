"""Where a recording goes: into the store, or into a shard's part for `fastci merge`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Calibration, Recording
from fastci_action.evidence.store import make_folder
from fastci_action.evidence.update import add_earlier
from fastci_action.execute.progress import Progress
from fastci_action.project.context import Project
from fastci_action.record import saving
from fastci_action.record.parts import Manifest, Part
from fastci_action.record.recordings import recordings_after
from fastci_action.record.run import PENDING, RecordRun
from fastci_action.record.sources import Sources
from fastci_action.report import coverage_floor
from fastci_action.report.model import Floor
from fastci_action.shards.model import Share
from fastci_action.support.redaction import redacted

Tests = Mapping[str, Recording]


@dataclass(frozen=True)
class ToStore:
    project: Project
    sources: Sources

    def save_interrupted(self, run: RecordRun) -> None:
        self._write(run, is_partial=True)

    def save(self, run: RecordRun, progress: Progress) -> tuple[RecordRun, Tests]:
        with progress.stage("Saving the evidence"):
            tests = self._write(run, is_partial=bool(run.results.errors))
        if run.is_complete:
            run = run.with_errors(*_below_floor(self.project))
        return run, tests

    def finish(
        self, run: RecordRun, calibrations: Mapping[str, Calibration], _progress: Progress
    ) -> None:
        self.project.store.add_history(run.new_history)
        self.project.store.set_calibrations(calibrations)

    def _write(self, run: RecordRun, is_partial: bool) -> Tests:
        analysis, footprints = run.analysis, run.results.footprints
        tests, calibrations = recordings_after(run, run.results.of)
        if analysis.evidence and not run.starts_afresh:
            superseded = analysis.superseded_by(run.results.of, run.cases)
            reimported = analysis.reimported(footprints)
            add_earlier(footprints, analysis.evidence, analysis.diffs, superseded, reimported)
        evidence = saving.evidence_of(
            self.project, self.sources, run, footprints, tests, calibrations, is_partial
        )
        saving.save(self.project, self.project.store, self.sources, evidence)
        return tests


@dataclass(frozen=True)
class ToPart:
    """It only reads the store, which other shards may share."""

    project: Project
    sources: Sources
    share: Share
    folder: Path

    def save_interrupted(self, run: RecordRun) -> None:
        self._write(run.with_errors(f"Shard {self.share.shard} was interrupted."), {})

    def save(self, run: RecordRun, _progress: Progress) -> tuple[RecordRun, Tests]:
        """A part is written once, and so only when it is finished."""
        tests = self._own_tests(run)
        is_short = any(each.blind_spot == PENDING for each in tests.values())
        if is_short and run.options.deadline == math.inf:
            run = run.with_errors(f"Shard {self.share.shard} has no result for some of its tests.")
        return run, tests

    def finish(
        self, run: RecordRun, calibrations: Mapping[str, Calibration], progress: Progress
    ) -> None:
        with progress.stage("Saving the part"):
            self._write(run, calibrations)

    def _own_tests(self, run: RecordRun) -> Tests:
        tests, _ = recordings_after(run, run.results.of)
        return {test: each for test, each in tests.items() if test in self.share}

    def _floor(self, run: RecordRun) -> Floor | None:
        analysis, results = run.analysis, run.results
        evidence = None if run.starts_afresh else analysis.evidence
        options = results.startup.pytest_cov or (evidence.snapshot.pytest_cov if evidence else None)
        superseded = analysis.superseded_by(run.due.union(results.of), run.cases)  # in any shard
        carried = evidence, analysis.diffs, superseded | analysis.reimported(results.footprints)
        return coverage_floor.floor_of(self.project, options, results.footprints, *carried)

    def _write(self, run: RecordRun, new_calibrations: Mapping[str, Calibration]) -> None:
        project, analysis, results = self.project, run.analysis, run.results
        evidence_of = partial(
            saving.evidence_of, project, self.sources, run, is_partial=bool(results.errors)
        )
        tests, calibrations = recordings_after(run, {})
        carried = Footprints()
        if analysis.evidence and not run.starts_afresh:
            reimported = analysis.reimported(results.footprints)
            add_earlier(carried, analysis.evidence, analysis.diffs, (), reimported)
            tests = {**analysis.recordings, **tests}  # the merge drops those that are gone
        ran = {test: each for test, each in self._own_tests(run).items() if test in results.of}
        manifest = Manifest(
            suite=project.suite,
            number=self.share.number,
            split=self.share.split,
            tests=tuple(case.id for case in run.cases),
            runs=run.new_history,
            errors=redacted(results.errors),
            floor=self._floor(run) if run.is_complete else None,
        )
        make_folder(self.folder)
        with Part(self.folder, manifest) as part:
            part.earlier.take_from(project.store)
            earlier = evidence_of(carried, tests, calibrations)
            saving.save(project, part.earlier, self.sources, earlier)
            part.fresh.save(evidence_of(results.footprints, ran, new_calibrations), {}, {}, "")
            part.seal()


def _below_floor(project: Project) -> list[str]:
    evidence = project.store.evidence()
    assert evidence
    options = evidence.snapshot.pytest_cov
    floor = coverage_floor.floor_of(project, options, Footprints(), evidence, {}, ())
    return coverage_floor.shortfall(floor)
