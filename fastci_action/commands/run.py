"""`fastci run`"""

from argparse import Namespace
from pathlib import Path

from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.report.files import write_report
from fastci_action.report.leads import with_leads
from fastci_action.report.progress import Progress
from fastci_action.report.terminal import Terminal
from fastci_action.running import run_change


def main(arguments: Namespace) -> int:
    with Project(load_settings(Path.cwd(), arguments)) as project:
        files = (arguments.json, arguments.markdown, arguments.needs_gpu)
        return run_and_show(project, arguments.base, *files, arguments.junit, arguments.html)


def run_and_show(
    project: Project,
    base: str,
    json: Path | None = None,
    markdown: Path | None = None,
    needs_gpu: Path | None = None,
    junit: Path | None = None,
    html: Path | None = None,
) -> int:
    report = with_leads(run_change(project, base, Progress()), project)
    Terminal().report(report)
    write_report(report, json, markdown, needs_gpu, junit, html)
    return int(report.verdict != "passed")
