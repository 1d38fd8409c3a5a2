"""`fastci plan`"""

from argparse import Namespace
from pathlib import Path

from fastci_action.errors import UserError
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.plan import make_plan
from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.report.build import build_report
from fastci_action.report.coverage_delta import percent_of
from fastci_action.report.files import write_report
from fastci_action.report.model import Coverage
from fastci_action.report.reproduce import for_readers
from fastci_action.report.terminal import Terminal


def main(arguments: Namespace) -> int:
    progress = Progress()
    with Project(load_settings(Path.cwd(), arguments)) as project:
        runner = Runner(project, progress)
        plan = make_plan(project, arguments.base, runner, progress)
        runner.dismiss()
    if runner.errors:
        raise UserError(f"there is no plan: {runner.errors[0]}")
    base = percent_of(plan.evidence.snapshot.coverage.values()) if plan.evidence else None
    report = for_readers(build_report(plan, Coverage(base)), project)
    write_report(report, arguments.json, None)
    Terminal().report(report)
    return 0
