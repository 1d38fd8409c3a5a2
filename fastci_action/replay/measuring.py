"""One commit as a pull request against its parent: FastCI's whole command, then the full suite."""

import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from fastci_action.errors import UserError
from fastci_action.evidence.model import Recording
from fastci_action.execute.events import Finished
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_suite
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings
from fastci_action.record import record
from fastci_action.replay import mutations
from fastci_action.replay.checkout import Checkout, Step
from fastci_action.replay.model import Commit, Comparison, Seeded, Side
from fastci_action.report import coverage_delta
from fastci_action.report.build import first_failure_seconds, spent_by
from fastci_action.report.files import read_report
from fastci_action.report.model import Report
from fastci_action.source.lines import numbers_in
from fastci_action.support.redaction import redacted


class _Unseen(Progress):
    def finished(self, test: Finished) -> None:
        pass

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[None]:
        yield


@dataclass
class Bench:
    checkout: Checkout
    settings: Settings
    flags: Sequence[str]  # those settings again, for `fastci run`
    folder: Path
    seed: int | None
    simulated_gpus: int = 0  # as found

    def measure(self, step: Step) -> Commit:
        self.checkout.visit(step.parent)
        before = self._record()
        shutil.rmtree(self.folder / "parent", ignore_errors=True)
        shutil.copytree(self.folder / "latest", self.folder / "parent")
        self.checkout.visit(step.commit)
        pair, report, lengths = self._compare(step.parent, stops_at_failure=False)
        after = self._record()
        covered = self._changed_lines_covered(step.parent)
        lost = sum(len(covered[p] & {*report.coverage.uncovered.get(p, ())}) for p in covered)
        return Commit(
            **asdict(pair),
            commit=step.commit,
            subject=step.subject,
            saved_seconds=_saved(pair, report, lengths),
            lines_covered=sum(map(len, covered.values())),
            lines_kept=sum(map(len, covered.values())) - lost,
            recording_seconds=round(before[0] + after[0], 3),
            calibration_seconds=round(before[1] + after[1], 3),
            seeded=None if self.seed is None or pair.breaks else self._seeded(step, covered),
        )

    def _project(self, store: str) -> Project:
        return Project(replace(self.settings, store=str(self.folder / store)))

    def _record(self) -> tuple[float, float]:
        """The seconds of recording, and of calibration."""
        start = time.monotonic()
        with self._project("latest") as project:
            self.simulated_gpus = project.suite.simulated_gpus
            evidence = project.store.evidence()
            if evidence and evidence.snapshot.commit == project.repository.head:
                return 0, 0
            calibration = record(project, _Unseen()).calibration_seconds
        return time.monotonic() - start - calibration, calibration

    def _compare(
        self, parent: str, stops_at_failure: bool
    ) -> tuple[Comparison, Report, dict[str, float]]:
        seconds, report = self._run_fastci(parent)
        full, recordings, full_seconds = self._run_in_full(stops_at_failure)
        old = _failures_in(recordings)
        new, errors, flaky = set(full.failures) - old, full.errors, set[str]()
        known = redacted(list(old))  # as the report names them
        caught = report.errors or any(e.fails_the_run and e.id not in known for e in report.tests)
        if (new or errors) and not caught:  # in full again, since it may depend on the order
            again = self._run_in_full(stops=False)[0]
            flaky, errors = new - set(again.failures), errors and again.errors
            new -= flaky
        gpu_seconds = report.spent.gpu_seconds if report.spent else 0
        pair = Comparison(
            full=Side(
                full_seconds,
                spent_by(full, recordings).gpu_seconds,
                first_failure_seconds(full, new),
            ),
            fastci=Side(round(seconds, 3), gpu_seconds, report.first_failure_seconds),
            breaks=bool(new or errors),
            missed=bool(new or errors) and not caught,
            failed_tests=tuple(sorted(new)),
            missed_tests=() if caught else tuple(sorted(new)),
            flaky_tests=tuple(sorted(flaky)),
        )
        lengths = {test: each.test.seconds for test, each in full.of.items()}
        return redacted(pair), report, redacted(lengths)

    def _run_in_full(self, stops: bool) -> tuple[Results, Mapping[str, Recording], float]:
        """As plain pytest would. With the parent's recordings, and its seconds."""
        with self._project("parent") as project, WorkerPool(project, _Unseen()) as pool:
            evidence = project.store.evidence()
            recordings = evidence.tests if evidence else {}
            fail_fast = stops and not _failures_in(recordings)
            options = RunOptions(
                recordings,
                tracing=Tracing("nothing"),
                hastens=False,
                may_fork=False,
                fail_fast=fail_fast,
            )
            start = time.monotonic()
            results = run_suite(pool, options).results
            return results, recordings, round(time.monotonic() - start, 3)

    def _run_fastci(self, parent: str) -> tuple[float, Report]:
        """On a copy of the store, as a pull request saves nothing for the next."""
        store, file = self.folder / "trial", self.folder / "report.json"
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(self.folder / "parent", store)
        file.unlink(missing_ok=True)
        own = [f"--base={parent}", f"--store={store}", f"--json={file}"]
        command = [sys.executable, "-m", "fastci_action", "run", *own, *self.flags]
        start = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        seconds = time.monotonic() - start
        if not file.exists():
            raise UserError(done.stderr.strip().rpartition("fastci: ")[2])
        return seconds, read_report(file)

    def _changed_lines_covered(self, parent: str) -> dict[str, set[int]]:
        with self._project("latest") as project:
            evidence = project.store.evidence()
            assert evidence
            counted = evidence.snapshot.coverage
            changed = project.repository.change_since(parent, project.files).lines
            covered = {}
            for path in changed.keys() & counted.keys():
                ran, among = (
                    coverage_delta.lines_run(evidence.uses[path]),
                    counted[path].statements.among,
                )
                covered[path] = set(numbers_in(among(changed[path]) & among(ran)))
            return covered

    def _seeded(self, step: Step, covered: Mapping[str, set[int]]) -> Seeded | None:
        faults = mutations.faults_on(covered, self.checkout.root)
        if not faults:
            return None
        fault = random.Random(f"{self.seed} {step.commit}").choice(faults)
        with fault.applied(self.checkout.root):
            pair, _, _ = self._compare(step.parent, stops_at_failure=True)
        return Seeded(**asdict(pair), fault=str(fault))


def _failures_in(recordings: Mapping[str, Recording]) -> set[str]:
    return {test for test, each in recordings.items() if each.outcome == "failed"}


def _saved(pair: Comparison, report: Report, lengths: Mapping[str, float]) -> dict[str, float]:
    """In the full suite's own seconds. The rest is start-up, tracing, retries and shared cores."""
    saved = {"select": 0.0, "prune": 0.0, "shrink": 0.0}
    for entry in report.tests:
        if entry.decision == "pruned" or entry.workload:
            stage = "prune" if entry.decision == "pruned" else "shrink"
            saved[stage] += lengths.get(entry.id, 0) - (entry.seconds or 0)
        elif entry.seconds is None:
            saved["select"] += lengths.get(entry.id, 0)
    if all(entry.seconds is None for entry in report.tests):  # then start-up is saved too
        saved["select"] = pair.full.seconds - pair.fastci.seconds
    saved["other"] = pair.full.seconds - pair.fastci.seconds - sum(saved.values())
    return {stage: round(seconds, 3) for stage, seconds in saved.items()}
