"""The step that tests, or does what the event and the inputs ask for instead."""

import json

from msgspec.structs import replace

from fastci_action.action import artifacts, gathering, inputs, outputs, recording
from fastci_action.action.artifacts import Artifacts
from fastci_action.action.events import Job, current_job, is_relayed
from fastci_action.action.suite import input_text, suite_name
from fastci_action.cli import exit_status
from fastci_action.commands.run import report_on
from fastci_action.commands.split import split_and_show, work_of
from fastci_action.project.context import Project
from fastci_action.publish import workflow
from fastci_action.publish.origin import current_origin
from fastci_action.publish.trial_merge import at_head
from fastci_action.report.files import write_json
from fastci_action.report.merge import failing, lost_its_coverage, read_merged
from fastci_action.report.model import Report
from fastci_action.report.terminal import Terminal
from fastci_action.report.wording import percent
from fastci_action.shards.model import Shard

_NO_BASE = (
    "The base is not in this clone, so tests were selected by what changed since the "
    "evidence, and there is no patch coverage. Give actions/checkout `fetch-depth: 0`."
)


def test() -> int:
    """Or plans shards, merges them, or gathers reports."""
    shard, patterns = inputs.shard(), input_text("reports")
    own = shard if isinstance(shard, Shard) else None
    with workflow.commands_stopped():
        if shard == "plan":
            return exit_status(_plan)
        if not is_relayed() and current_job().kind == "record":
            inputs.least_patch_coverage()  # a bad input shows on the push that brings it
            if not patterns:
                return exit_status(recording.merge if shard == "merge" else lambda: _record(own))
            is_well = set(inputs.needed_jobs().values()) <= {"success"}
            if is_well and not any(gathering.matches(patterns).values()):
                return 0  # a recording leaves no report
        try:
            least = inputs.least_patch_coverage()
            if shard == "merge":
                report = read_merged(Artifacts().of_shards(artifacts.REPORT))
            else:
                report = gathering.gather(patterns) if patterns else _run(own)
            report = report if own else _held_to(least, report)
            Terminal().report(report)
            status = int(report.verdict != "passed" and not is_relayed())
        except Exception as error:
            report, status = replace(outputs.failure_for(error), shard=own), 2
    if not own:
        outputs.show(report, inputs.folder())
        return status
    report = replace(report, name=suite_name())  # the merge speaks for it
    outputs.hand_over(report, inputs.folder())
    write_json(Artifacts().outbox(f"shard-{own.number}") / artifacts.REPORT, report)
    return status


def _project() -> Project:
    settings = replace(inputs.settings(), store=str(inputs.folder() / "store"))
    if current_job().kind == "verify":
        settings = replace(settings, prune=False, reduce=False, budget=None)
    return Project(settings)


def _plan() -> int:
    job, limits = current_job(), inputs.shard_limits()
    with _project() as project:
        base = None if job.kind == "record" else _base(project, job)
        work = work_of(project, base, is_everything=job.is_full or inputs.is_shadow())
    split = split_and_show(work, *limits)
    write_json(Artifacts().outbox("plan") / artifacts.SPLIT, split)
    count = len(split.seconds)
    workflow.set_outputs(shards=json.dumps([str(Shard(n + 1, count)) for n in range(count)]))
    return 0


def _record(shard: Shard | None) -> int:
    with _project() as project:
        return recording.record_suite(project, shard)


def _run(shard: Shard | None) -> Report:
    share = shard and Artifacts().as_planned(shard)
    with _project() as project:
        base = _base(project, current_job())
        report = report_on(project, base, is_mergeable=True, shard=share, shadow=inputs.is_shadow())
    return at_head(report, head) if (head := current_job().head) else report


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


def _base(project: Project, job: Job) -> str:
    repository = project.repository
    parents = repository.parents()
    # A pull request is checked out as a trial merge, whose first parent is the newest base.
    base = parents[0] if job.head and parents[1:] == [job.head] else job.base
    if not repository.merge_base(base):
        repository.fetch_with_parents(repository.head)
    if repository.merge_base(base):
        return base
    project.notes.append(_NO_BASE)
    return "HEAD"
