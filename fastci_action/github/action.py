"""The steps of action.yml: `python -m fastci_action.github.action STEP`.

Only `comment` is given the token.
"""

import json
import os
import platform
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from glob import glob
from pathlib import Path

from msgspec.structs import replace

import cluster_model
from fastci_action import recording
from fastci_action.cli import exit_status
from fastci_action.commands.merge import merge_and_show
from fastci_action.commands.record import show
from fastci_action.commands.run import report_on
from fastci_action.commands.split import split_and_show, work_of
from fastci_action.errors import UserError
from fastci_action.evidence.model import Recording
from fastci_action.evidence.store import FORMAT
from fastci_action.github import artifacts, inputs, workflow
from fastci_action.github.artifacts import Artifacts
from fastci_action.github.events import (
    Job,
    current_job,
    current_origin,
    event_name,
    has_relayed_run_failed,
)
from fastci_action.project import interpreter
from fastci_action.project.context import Project
from fastci_action.project.environment import project_environment
from fastci_action.report.files import (
    id_list,
    ids_for_real_gpus,
    read_report,
    write_json,
    write_report,
)
from fastci_action.report.merge import failing, lost_its_coverage, read_merged
from fastci_action.report.model import Report
from fastci_action.report.progress import Progress
from fastci_action.report.terminal import Terminal
from fastci_action.report.wording import percent
from fastci_action.shards.model import Shard
from fastci_action.shards.parts import MANIFEST

_NO_BASE = (
    "The base is not in this clone, so tests were selected by what changed since the "
    "evidence, and there is no patch coverage. Give actions/checkout `fetch-depth: 0`."
)
_NOT_ALL = "The workflow failed although these reports pass, so a suite may have left no report."


def prepare() -> int:
    """Names the cache entry, the folder and the artifacts that belong to this suite."""
    temporary, name, shard = Path(os.environ["RUNNER_TEMP"]), inputs.name_digest(), inputs.shard()
    if inputs.text("reports"):
        workflow.set_outputs(folder=temporary / "published" / name)
        return 0
    current_job()
    if shard == "merge":
        workflow.set_outputs(folder=temporary / f"fastci-{name}")
        Artifacts(temporary / f"fastci-{name}", name).ask_for("shard-*")
        return 0
    settings = inputs.settings()
    python = interpreter.find_python(settings.python)
    version = interpreter.inspect(python, project_environment(), Path.cwd(), ()).version
    folder = os.path.relpath(Path.cwd(), os.environ["GITHUB_WORKSPACE"])
    cluster = settings.cluster, settings.gpus, settings.topology, settings.launcher
    key = f"fastci-{FORMAT}-{inputs.digest(name, folder, settings.pytest_args, version, cluster)}"
    workflow.set_outputs(key=key, folder=temporary / key)
    if isinstance(shard, Shard):
        Artifacts(temporary / key, name).ask_for("plan")
    if settings.cluster != "off":
        with suppress(cluster_model.SimulationUnavailable):  # the next step says why
            devices, key = cluster_model.cache_entry(python, project_environment())
            # A binary also depends on the system's C++ library.
            system = "".join(platform.libc_ver())
            workflow.set_outputs(devices=devices, devices_key=f"fastci-{key}-{system}")
    return 0


def test() -> int:
    """Or plans shards, merges them, or gathers reports."""
    shard, patterns = inputs.shard(), inputs.text("reports")
    least, wants_comment = inputs.least_patch_coverage(), inputs.wants_comment()
    is_relayed = bool(patterns) and event_name() == "workflow_run"
    own = shard if isinstance(shard, Shard) else None
    with workflow.commands_stopped():
        if shard == "plan":
            return exit_status(_plan)
        if not is_relayed and current_job().kind == "record":
            if not patterns:
                return exit_status(_merge_recording if shard == "merge" else lambda: _record(own))
            if not any(_matches(patterns).values()):  # a recording leaves no report
                return 0
        try:
            if shard == "merge":
                report = read_merged(_artifacts().of_shards(artifacts.REPORT))
            else:
                report = _gather(patterns) if patterns else _run(own)
            report = report if own else _held_to(least, report)
            if is_relayed and report.verdict == "passed" and has_relayed_run_failed():
                report = replace(report, notes=(_NOT_ALL, *report.notes))
            Terminal().report(report)
            status = int(report.verdict != "passed" and not is_relayed)
        except Exception as error:  # reported, or an earlier pass would stay on show
            why = str(error) if isinstance(error, UserError | OSError) else traceback.format_exc()
            print(f"fastci: {why}", flush=True)
            errors = (f"FastCI could not test this change:\n{why}",)
            report = Report(verdict="failed", base="", head="", shard=own, errors=errors, tests=())
            status = 2
    report = replace(report, name=inputs.suite_name())
    _hand_over(report)
    if own:  # the merge speaks for it
        write_json(_artifacts().outbox(f"shard-{own.number}") / artifacts.REPORT, report)
        return status
    workflow.add_summary(report)
    if not is_relayed:  # the run that tested has them
        print(*workflow.annotations(report), sep="\n")
    if wants_comment and current_origin():
        workflow.set_outputs(comment="true")
    return status


def comment() -> int:
    """A failure to post never changes the verdict, and the summary has the report."""
    from fastci_action.github.comments import WORKFLOW_LOGIN, publish  # PyGithub is slow to import

    origin, author = current_origin(), inputs.text("comment-author") or WORKFLOW_LOGIN
    assert origin
    try:
        print(publish(read_report(Path(inputs.text("report"))), origin, author))
    except Exception as error:
        print(workflow.annotation("warning", "FastCI", str(error)))
    return 0


def _folder() -> Path:
    return Path(inputs.text("folder"))


def _artifacts() -> Artifacts:
    return Artifacts(_folder(), inputs.name_digest())


def _project() -> Project:
    settings = replace(inputs.settings(), store=str(_folder() / "store"))
    if current_job().kind == "verify":
        settings = replace(settings, prune=False, reduce=False, budget=None)
    return Project(settings)


def _plan() -> int:
    job, limits = current_job(), inputs.shard_limits()
    with _project() as project:
        base = None if job.kind == "record" else _base(project, job)
        work = work_of(project, base, is_everything=job.is_full or inputs.is_shadow())
    split = split_and_show(work, *limits)
    write_json(_artifacts().outbox("plan") / artifacts.SPLIT, split)
    count = len(split.seconds)
    workflow.set_outputs(shards=json.dumps([str(Shard(n + 1, count)) for n in range(count)]))
    return 0


def _record(shard: Shard | None) -> int:
    full, key = current_job().is_full or inputs.is_shadow(), _folder().name
    with _project() as project:
        if shard:
            share, outbox = (
                _artifacts().as_planned(shard),
                _artifacts().outbox(f"shard-{shard.number}"),
            )
            (outbox / artifacts.KEY).write_text(key)
            part = outbox / artifacts.PART
            recorded = recording.record_shard(project, Progress(), share, part, full)
        else:
            recorded = recording.record(project, Progress(), full)
            workflow.set_outputs(recorded=key, store=_folder() / "store")
    is_first = not shard or shard.number == 1
    if is_first and inputs.text("devices") and Path(inputs.text("devices")).is_dir():
        workflow.set_outputs(simulated="true")
    return _end_recording(show(project, recorded), recorded.tests)


def _merge_recording() -> int:
    key = _artifacts().cache_key()
    store = _folder().with_name(key) / "store"  # its path is part of the cache entry's identity
    manifests = _artifacts().of_shards(f"{artifacts.PART}/{MANIFEST}")
    status, merged = merge_and_show([file.parent for file in manifests], store)
    workflow.set_outputs(recorded=key, store=store)
    return _end_recording(status, merged.tests)


def _end_recording(status: int, tests: Mapping[str, Recording]) -> int:
    ids = id_list(test for test, each in tests.items() if each.outcome == "needs-gpu")
    workflow.set_outputs(verdict="failed" if status else "passed", needs_gpu=ids.strip())
    return status


def _run(shard: Shard | None) -> Report:
    share = shard and _artifacts().as_planned(shard)
    with _project() as project:
        base = _base(project, current_job())
        return report_on(project, base, is_mergeable=True, shard=share, shadow=inputs.is_shadow())


def _matches(patterns: str) -> dict[str, list[str]]:
    lines = filter(None, map(str.strip, patterns.splitlines()))
    return {pattern: sorted(glob(pattern, recursive=True)) for pattern in lines}


def _gather(patterns: str) -> Report:
    files: list[Path] = []
    for pattern, found in _matches(patterns).items():
        if not found:
            raise UserError(f"no report matches {pattern}")
        files += map(Path, found)
    return read_merged(files)


def _held_to(least: float, report: Report) -> Report:
    patch = report.coverage.patch_percent
    # Only a pull request's clone is sure to reach its base at `fetch-depth: 2`.
    lacks_base = current_origin() and any(note.endswith(_NO_BASE) for note in report.notes)
    if least and (lacks_base or lost_its_coverage(report)):
        return failing(report, "Patch coverage is unknown, so min-patch-coverage cannot be checked")
    if patch is None or patch >= least:
        return report
    error = f"Patch coverage is {percent(patch)}, and min-patch-coverage is {percent(least)}"
    return failing(report, error)


def _hand_over(report: Report) -> None:
    file, junit, html = (_folder() / each for each in ("report.json", "junit.xml", "report.html"))
    write_report(report, file, None, junit=junit, html=html)
    patch = report.coverage.patch_percent
    workflow.set_outputs(
        verdict=report.verdict,
        passed=sum(entry.outcome == "passed" for entry in report.tests),
        failed=sum(entry.fails_the_run for entry in report.tests),
        deferred=sum(entry.outcome == "deferred" for entry in report.tests),
        missed=report.shadow.missed if report.shadow else "",
        patch_coverage="" if patch is None else f"{patch:g}",
        needs_gpu=ids_for_real_gpus(report).strip(),
        report=file,
        junit=junit,
        html=html,
    )


def _base(project: Project, job: Job) -> str:
    repository = project.repository
    parents = repository.parents()
    # A pull request is checked out as a trial merge, whose first parent is the newest base.
    base = parents[0] if job.head and parents[1:] == [job.head] else job.base
    if not repository.shares_history_with(base):
        repository.fetch_with_parents(repository.head)
    if repository.shares_history_with(base):
        return base
    project.notes.append(_NO_BASE)
    return "HEAD"


if __name__ == "__main__":
    sys.exit(exit_status({"prepare": prepare, "test": test, "comment": comment}[sys.argv[1]]))
