"""The steps of action.yml: `python -m fastci_action.github.action STEP`.

Only `comment` is given the token.
"""

import json
import os
import platform
import sys
from contextlib import suppress
from glob import glob
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace

import cluster_model
from fastci_action.cli import exit_status
from fastci_action.commands.record import record_and_show
from fastci_action.commands.run import report_on
from fastci_action.errors import UserError
from fastci_action.evidence.store import FORMAT
from fastci_action.github import inputs, workflow
from fastci_action.github.events import Job, current_job, current_origin, event_name
from fastci_action.project import interpreter
from fastci_action.project.context import Project
from fastci_action.project.environment import project_environment
from fastci_action.report.files import ids_for_real_gpus, read_report, write_report
from fastci_action.report.merge import read_merged
from fastci_action.report.model import Report
from fastci_action.report.terminal import Terminal
from fastci_action.report.wording import percent


def prepare() -> int:
    """Names the cache entry and the folder that belong to this suite."""
    temporary = Path(os.environ["RUNNER_TEMP"])
    if inputs.text("reports"):
        workflow.set_outputs(folder=temporary / "published" / _digest(inputs.suite_name()))
        return 0
    current_job()
    settings = inputs.settings()
    python = interpreter.find_python(settings.python)
    version = interpreter.inspect(python, project_environment(), Path.cwd(), ()).version
    folder = os.path.relpath(Path.cwd(), os.environ["GITHUB_WORKSPACE"])
    cluster = settings.cluster, settings.gpus, settings.topology, settings.launcher
    suite = _digest(inputs.suite_name(), folder, settings.pytest_args, version, cluster)
    key = f"fastci-{FORMAT}-{suite}"
    workflow.set_outputs(key=key, folder=temporary / key)
    if settings.cluster != "off":
        with suppress(cluster_model.SimulationUnavailable):  # the next step says why
            devices, key = cluster_model.cache_entry(python, project_environment())
            # A binary also depends on the system's C++ library.
            system = "".join(platform.libc_ver())
            workflow.set_outputs(devices=devices, devices_key=f"fastci-{key}-{system}")
    return 0


def test() -> int:
    """Or, given reports, gathers them and runs nothing."""
    folder, patterns = Path(inputs.text("folder")), inputs.text("reports")
    least, wants_comment = inputs.least_patch_coverage(), inputs.wants_comment()
    is_relayed = bool(patterns) and event_name() == "workflow_run"
    with workflow.commands_stopped():
        if not is_relayed and current_job().kind == "record":
            return 0 if patterns else exit_status(lambda: _record(folder))
        try:
            report = _held_to(least, _gather(patterns) if patterns else _run(folder))
            Terminal().report(report)
            status = int(report.verdict != "passed" and not is_relayed)
        except (UserError, OSError) as error:  # reported, or an earlier pass would stay on show
            print(f"fastci: {error}", flush=True)
            errors = (f"FastCI could not test this change:\n{error}",)
            report, status = Report(verdict="failed", base="", head="", errors=errors, tests=()), 2
    _hand_over(replace(report, name=inputs.suite_name()), folder)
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


def _record(folder: Path) -> int:
    settings = replace(inputs.settings(), store=str(folder / "store"))
    status = record_and_show(settings, current_job().is_full)
    workflow.set_outputs(recorded="true", verdict="failed" if status else "passed")
    if inputs.text("devices") and Path(inputs.text("devices")).is_dir():
        workflow.set_outputs(simulated="true")
    return status


def _run(folder: Path) -> Report:
    job, settings = current_job(), replace(inputs.settings(), store=str(folder / "store"))
    if job.kind == "verify":
        settings = replace(settings, prune=False, reduce=False, budget=None)
    with Project(settings) as project:
        return report_on(project, _base(project, job), is_mergeable=True)


def _gather(patterns: str) -> Report:
    files: list[Path] = []
    for pattern in filter(None, map(str.strip, patterns.splitlines())):
        if not (found := sorted(glob(pattern, recursive=True))):
            raise UserError(f"no report matches {pattern}")
        files += map(Path, found)
    return read_merged(files)


def _held_to(least: float, report: Report) -> Report:
    patch = report.coverage.patch_percent
    if patch is None or patch >= least:
        return report
    error = f"Patch coverage is {percent(patch)}, and min-patch-coverage is {percent(least)}"
    return replace(report, verdict="failed", errors=(*report.errors, error))


def _hand_over(report: Report, folder: Path) -> None:
    file, junit, html = (folder / each for each in ("report.json", "junit.xml", "report.html"))
    write_report(report, file, None, junit=junit, html=html)
    workflow.add_summary(report)
    patch = report.coverage.patch_percent
    workflow.set_outputs(
        verdict=report.verdict,
        passed=sum(entry.outcome == "passed" for entry in report.tests),
        failed=sum(entry.fails_the_run for entry in report.tests),
        deferred=sum(entry.outcome == "deferred" for entry in report.tests),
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
    project.notes.append(
        "The base is not in this clone, so tests were selected by what changed since the "
        "evidence, and there is no patch coverage. Give actions/checkout `fetch-depth: 0`."
    )
    return "HEAD"


def _digest(*values: object) -> str:
    return blake2b(json.dumps(values).encode(), digest_size=8).hexdigest()


if __name__ == "__main__":
    sys.exit(exit_status({"prepare": prepare, "test": test, "comment": comment}[sys.argv[1]]))
