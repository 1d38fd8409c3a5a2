"""`fastci plan`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.execute.progress import Progress
from fastci_action.pipeline import plan_change
from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.report.build import report_of_plan
from fastci_action.report.coverage_delta import percent_of
from fastci_action.report.files import write_report
from fastci_action.report.model import Coverage
from fastci_action.report.reproduce import for_readers
from fastci_action.report.terminal import Terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_base(parser)
    options.add_no_prune(parser)
    options.add_suite(parser)
    options.add_json(parser)
    options.add_budget(parser)


def main(arguments: Namespace) -> int:
    with Project(load_settings(Path.cwd(), arguments)) as project:
        run = plan_change(project, arguments.base, Progress())
    if run.results.errors:
        raise UserError(f"there is no plan: {run.results.errors[0]}")
    evidence = run.plan.evidence
    base = percent_of(evidence.snapshot.coverage.values()) if evidence else None
    report = for_readers(report_of_plan(run.plan, Coverage(base)), project)
    write_report(report, arguments.json, None)
    Terminal().report(report)
    return 0
