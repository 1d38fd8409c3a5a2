"""The steps of action.yml: `python -m fastci_action.github.action STEP`.

None of these is given the token, which `poster` holds.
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
from fastci_action import record
from fastci_action.cli import exit_status
from fastci_action.commands.merge import merge_and_show
from fastci_action.commands.record import show
from fastci_action.commands.run import report_on
from fastci_action.commands.split import split_and_show, work_of
from fastci_action.errors import UserError
from fastci_action.evidence.model import Recording
from fastci_action.evidence.store import FORMAT
from fastci_action.execute.progress import Progress
from fastci_action.github import artifacts, cache, inputs, poster, supervision, workflow
from fastci_action.github.artifacts import Artifacts
from fastci_action.github.events import (
    Job,
    current_job,
    current_origin,
    event_name,
    has_relayed_run_failed,
)
from fastci_action.github.thread import input_text, suite_name
from fastci_action.github.trial_merge import at_head
from fastci_action.project import interpreter
from fastci_action.project.context import Project
from fastci_action.project.environment import git_environment, project_environment
from fastci_action.record.parts import MANIFEST
from fastci_action.report.files import (
    id_list,
    ids_for_real_gpus,
    read_report,
    write_json,
    write_report,
)
from fastci_action.report.markdown import render
from fastci_action.report.merge import failing, lost_its_coverage, read_merged
from fastci_action.report.model import Report
from fastci_action.report.terminal import Terminal
from fastci_action.report.wording import percent, plural
from fastci_action.shards.model import Shard
from fastci_action.support.redaction import masked_arguments, redacted

_NO_BASE = (
    "The base is not in this clone, so tests were selected by what changed since the "
    "evidence, and there is no patch coverage. Give actions/checkout `fetch-depth: 0`."
)
_NOT_ALL = "The workflow failed although these reports pass, so a suite may have left no report."
_UNFINISHED = "The step was cancelled or killed before it had a result."


def prepare() -> int:
    """Leaves a failed report, which stands unless `test` gets to replace it."""
    temporary, name = Path(os.environ["RUNNER_TEMP"]), inputs.name_digest()
    folder = (
        temporary / "published" / name if input_text("reports") else temporary / f"fastci-{name}"
    )
    has_report = (_is_relayed() or current_job().kind != "record") and inputs.shard() != "plan"
    try:
        inputs.check_comment()
        if inputs.shard() == "merge":
            Artifacts(folder, name).ask_for("shard-*")
        elif not input_text("reports"):
            folder = _prepare_suite(temporary, name)
    except Exception as error:
        if not has_report:
            raise
        _show(_failure(_told(error)), folder)
        return 2
    workflow.set_outputs(folder=folder)
    if has_report:
        write_json(folder / artifacts.REPORT, replace(_failure(_UNFINISHED), name=suite_name()))
        workflow.set_outputs(report=folder / artifacts.REPORT, verdict="failed", standing="failed")
    return 0


def test() -> int:
    """Or plans shards, merges them, or gathers reports."""
    shard, patterns = inputs.shard(), input_text("reports")
    own = shard if isinstance(shard, Shard) else None
    with workflow.commands_stopped():
        if shard == "plan":
            return exit_status(_plan)
        if not _is_relayed() and current_job().kind == "record":
            inputs.least_patch_coverage()  # a bad input shows on the push that brings it
            if not patterns:
                return exit_status(_merge_recording if shard == "merge" else lambda: _record(own))
            is_well = set(inputs.needed_jobs().values()) <= {"success"}
            if is_well and not any(_matches(patterns).values()):  # a recording leaves no report
                return 0
        try:
            least = inputs.least_patch_coverage()
            if shard == "merge":
                report = read_merged(_artifacts().of_shards(artifacts.REPORT))
            else:
                report = _gather(patterns) if patterns else _run(own)
            report = report if own else _held_to(least, report)
            Terminal().report(report)
            status = int(report.verdict != "passed" and not _is_relayed())
        except Exception as error:
            report, status = replace(_failure(_told(error)), shard=own), 2
    if not own:
        _show(report, _folder())
        return status
    report = replace(report, name=suite_name())  # the merge speaks for it
    _hand_over(report, _folder())
    write_json(_artifacts().outbox(f"shard-{own.number}") / artifacts.REPORT, report)
    return status


def supervised_test() -> int:
    return supervision.supervise(lambda: exit_status(test), _folder() / "lock")


def stop() -> int:
    supervision.stop(_folder() / "lock")
    return 0


def comment() -> int:
    """A failure to post never changes the verdict, and the summary has the report."""
    try:
        file = input_text("report")
        print(poster.send(Path(input_text("poster")), file and render(read_report(Path(file)))))
    except Exception as error:
        print(workflow.annotation("warning", "FastCI", redacted(str(error))))
    return 0


def _prepare_suite(temporary: Path, name: str) -> Path:
    """Names its cache entries and its artifacts, and returns its folder."""
    settings = inputs.settings()
    python = interpreter.find_python(settings.python)
    version = interpreter.inspect(python, project_environment(), Path.cwd(), ()).version
    folder = os.path.relpath(Path.cwd(), os.environ["GITHUB_WORKSPACE"])
    cluster = settings.cluster, settings.gpus, settings.topology
    # Forks can list the keys, and a hash confirms a guess.
    words = masked_arguments([*settings.launcher.split(), "--", *settings.pytest_args])
    key = f"fastci-{FORMAT}-{inputs.digest(name, folder, words, version, cluster)}"
    ancestors = cache.nearest_ancestors(current_job())
    workflow.set_outputs(key=key, restore_keys=cache.restore_keys(key, ancestors))
    if isinstance(inputs.shard(), Shard):
        Artifacts(temporary / key, name).ask_for("plan")
    if settings.cluster != "off":
        with suppress(cluster_model.SimulationUnavailable):  # the next step says why
            devices, identity = cluster_model.cache_entry(python, project_environment())
            # A binary also depends on the system's C++ library.
            system = "".join(platform.libc_ver())
            workflow.set_outputs(devices=devices, devices_key=f"fastci-{identity}-{system}")
    return temporary / key


def _is_relayed() -> bool:
    return bool(input_text("reports")) and event_name() == "workflow_run"


def _told(error: Exception) -> str:
    why = str(error) if isinstance(error, UserError | OSError) else traceback.format_exc()
    why = redacted(why)
    print(f"fastci: {why}", flush=True)
    return why


def _failure(why: str) -> Report:
    errors = (f"FastCI could not test this change:\n{why}",)
    return Report(verdict="failed", base="", head="", errors=errors, tests=())


def _show(report: Report, folder: Path) -> None:
    report = replace(report, name=suite_name())
    _hand_over(report, folder)
    workflow.add_summary(report)
    if not _is_relayed():  # the run that tested has them
        print(*workflow.annotations(report), sep="\n")


def _folder() -> Path:
    return Path(input_text("folder"))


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
            (outbox / artifacts.KEY).write_text(f"{key} {project.repository.head}")
            part = outbox / artifacts.PART
            recorded = record.record(project, Progress(), full, part=(share, part))
        else:
            _ask_to_save(key, project.repository.head)  # now, as the step may be cancelled
            recorded = record.record(project, Progress(), full)
    is_first = not shard or shard.number == 1
    if is_first and input_text("devices") and Path(input_text("devices")).is_dir():
        workflow.set_outputs(simulated="true")
    return _end_recording(show(project, recorded), recorded.tests)


def _merge_recording() -> int:
    key, commit = _artifacts().recorded()
    manifests = _artifacts().of_shards(f"{artifacts.PART}/{MANIFEST}")
    status, merged = merge_and_show([file.parent for file in manifests], _store_of(key))
    _ask_to_save(key, commit)
    return _end_recording(status, merged.tests)


def _store_of(key: str) -> Path:
    """Its path is part of the cache entry's identity."""
    return _folder().with_name(key) / "store"


def _ask_to_save(key: str, commit: str) -> None:
    workflow.set_outputs(recorded=cache.entry_key(key, commit), store=_store_of(key))


def _end_recording(status: int, tests: Mapping[str, Recording]) -> int:
    ids = id_list(test for test, each in tests.items() if each.outcome == "needs-gpu")
    workflow.set_outputs(verdict="failed" if status else "passed", needs_gpu=ids.strip())
    return status


def _run(shard: Shard | None) -> Report:
    share = shard and _artifacts().as_planned(shard)
    with _project() as project:
        base = _base(project, current_job())
        report = report_on(project, base, is_mergeable=True, shard=share, shadow=inputs.is_shadow())
    return at_head(report, head) if (head := current_job().head) else report


def _matches(patterns: str) -> dict[str, list[str]]:
    lines = filter(None, map(str.strip, patterns.splitlines()))
    return {pattern: sorted(glob(pattern, recursive=True)) for pattern in lines}


def _gather(patterns: str) -> Report:
    files: list[Path] = []
    jobs = inputs.needed_jobs()
    failed = ", ".join(name for name, result in jobs.items() if result != "success")
    for pattern, found in _matches(patterns).items():
        if not found:
            raise UserError(f"no report matches {pattern}" + f". Failed: {failed}" * bool(failed))
        files += map(Path, found)
    files = list({file.resolve(): file for file in files}.values())
    report = read_merged(_of_head(file, number) for number, file in enumerate(files))
    if len(jobs) > len(files):
        ran = f"{plural(len(jobs), 'job')} ran, and left {plural(len(files), 'report')}"
        return failing(report, f"A suite left no report: {ran} ({', '.join(jobs)})")
    if report.verdict != "passed":
        return report
    if failed:
        return failing(report, f"No report says why these jobs did not pass: {failed}")
    return failing(report, _NOT_ALL) if _is_relayed() and has_relayed_run_failed() else report


def _of_head(file: Path, number: int) -> Path:
    """A report that `fastci run` wrote is still of the trial merge."""
    if _is_relayed() or not (head := current_job().head) or not file.is_file():
        return file
    report = read_report(file)
    if (moved := at_head(report, head)) is report:
        return file
    write_json(copy := _folder() / str(number) / file.name, moved)
    return copy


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


def _hand_over(report: Report, folder: Path) -> None:
    file, junit, html = (folder / each for each in (artifacts.REPORT, "junit.xml", "report.html"))
    write_report(report, file, None, junit=junit, html=html)
    patch = report.coverage.patch_percent
    workflow.set_outputs(
        verdict=report.verdict,
        standing=report.standing,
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
    os.environ.update(git_environment(Path.cwd()))
    steps = {"prepare": prepare, "test": supervised_test, "stop": stop, "comment": comment}
    sys.exit(exit_status(steps[sys.argv[1]]))
