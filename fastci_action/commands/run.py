"""`fastci run`"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fastci_action.commands import options
from fastci_action.evidence.store import UnusableStore
from fastci_action.execute.progress import Progress
from fastci_action.pipeline import run_change
from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.report.coverage_delta import with_base_lines
from fastci_action.report.files import write_report
from fastci_action.report.model import Report
from fastci_action.report.reproduce import for_readers
from fastci_action.report.terminal import Terminal
from fastci_action.shards.model import Shard, Share, shard_in
from fastci_action.support import clock


def add_arguments(parser: ArgumentParser) -> None:
    options.add_base(parser)
    options.add_no_prune(parser)
    options.add_no_reduce(parser)
    options.add_suite(parser)
    options.add_json(parser)
    options.add_markdown(parser)
    options.add_budget(parser)
    options.add_jobs(parser)
    options.add_shard(parser)
    add = parser.add_argument
    add(
        "--needs-gpu",
        type=Path,
        metavar="FILE",
        help="list the tests that need a real GPU, for `pytest @FILE`",
    )
    add("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    add("--html", type=Path, metavar="FILE", help="write the report as a web page")
    add("--fail-fast", action="store_true", default=None, help="stop at the first failure")
    add(
        "--shadow",
        action="store_true",
        help="run every test, and report what FastCI would have saved and missed",
    )


def main(arguments: Namespace) -> int:
    shard = shard_in(arguments)
    forms = arguments.json, arguments.markdown, arguments.needs_gpu, arguments.junit, arguments.html
    with Project(load_settings(Path.cwd(), arguments)) as project:
        return run_and_show(project, arguments.base, *forms, shard, arguments.shadow)


def run_and_show(
    project: Project,
    base: str,
    json: Path | None = None,
    markdown: Path | None = None,
    needs_gpu: Path | None = None,
    junit: Path | None = None,
    html: Path | None = None,
    shard: Shard | Share | None = None,
    shadow: bool = False,
) -> int:
    is_mergeable = bool(json and (shard or _has_other_suites(project)))
    report = report_on(project, base, is_mergeable, shard, shadow)
    Terminal().report(report)
    write_report(report, json, markdown, needs_gpu, junit, html)
    return int(report.verdict != "passed")


def report_on(
    project: Project, base: str, is_mergeable: bool, shard: Shard | Share | None, shadow: bool
) -> Report:
    """Coverage that can be merged needs the lines of every file, which take time to read."""
    report = for_readers(run_change(project, base, Progress(), shard, shadow), project)
    coverage = report.coverage
    if not is_mergeable:
        coverage = replace(coverage, lines=None)
    elif report.recorded_at is not None and (evidence := project.store.evidence()):
        coverage = with_base_lines(coverage, evidence)
    return replace(report, coverage=coverage, elapsed_seconds=clock.elapsed())


def _has_other_suites(project: Project) -> bool:
    with suppress(UnusableStore):
        return any(suite != project.suite for suite in project.store.recorded_suites())
    return False
