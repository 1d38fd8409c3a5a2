"""On the default branch: records a suite, or merges its shards, for the cache."""

from collections.abc import Mapping
from pathlib import Path

from fastci_action import record
from fastci_action.action import artifacts, cache, inputs
from fastci_action.action.artifacts import Artifacts
from fastci_action.action.events import current_job
from fastci_action.action.suite import input_text
from fastci_action.commands.merge import merge_and_show
from fastci_action.commands.record import show
from fastci_action.evidence.model import Recording
from fastci_action.execute.progress import Progress
from fastci_action.project.context import Project
from fastci_action.publish import workflow
from fastci_action.record.parts import MANIFEST
from fastci_action.report.files import id_list
from fastci_action.shards.model import Shard


def record_suite(project: Project, shard: Shard | None) -> int:
    full, key = current_job().is_full or inputs.is_shadow(), inputs.folder().name
    if shard:
        share, outbox = Artifacts().as_planned(shard), Artifacts().outbox(f"shard-{shard.number}")
        (outbox / artifacts.KEY).write_text(f"{key} {project.repository.head}")
        recorded = record.record(project, Progress(), full, part=(share, outbox / artifacts.PART))
    else:
        _ask_to_save(key, project.repository.head)  # now, as the step may be cancelled
        recorded = record.record(project, Progress(), full)
    is_first = not shard or shard.number == 1
    if is_first and input_text("devices") and Path(input_text("devices")).is_dir():
        workflow.set_outputs(simulated="true")
    return _end_recording(show(project, recorded), recorded.tests)


def merge() -> int:
    key, commit = Artifacts().recorded()
    manifests = Artifacts().of_shards(f"{artifacts.PART}/{MANIFEST}")
    status, merged = merge_and_show([file.parent for file in manifests], _store_of(key))
    _ask_to_save(key, commit)
    return _end_recording(status, merged.tests)


def _store_of(key: str) -> Path:
    """Its path is part of the cache entry's identity."""
    return inputs.folder().with_name(key) / "store"


def _ask_to_save(key: str, commit: str) -> None:
    workflow.set_outputs(recorded=cache.entry_key(key, commit), store=_store_of(key))


def _end_recording(status: int, tests: Mapping[str, Recording]) -> int:
    ids = id_list(test for test, each in tests.items() if each.outcome == "needs-gpu")
    workflow.set_outputs(verdict="failed" if status else "passed", needs_gpu=ids.strip())
    return status
