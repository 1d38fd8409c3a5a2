"""Hands a report to the runner: as files, outputs, a summary and annotations."""

import traceback
from pathlib import Path

from msgspec.structs import replace

from fastci_action.action import artifacts
from fastci_action.action.events import is_relayed
from fastci_action.action.suite import suite_name
from fastci_action.errors import UserError
from fastci_action.publish import workflow
from fastci_action.report.files import ids_for_real_gpus, write_report
from fastci_action.report.model import Report
from fastci_action.support.redaction import redacted


def show(report: Report, folder: Path) -> None:
    report = replace(report, name=suite_name())
    hand_over(report, folder)
    workflow.add_summary(report)
    if not is_relayed():  # the run that tested has them
        print(*workflow.annotations(report), sep="\n")


def hand_over(report: Report, folder: Path) -> None:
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


def failure(why: str) -> Report:
    errors = (f"FastCI could not test this change:\n{why}",)
    return Report(verdict="failed", base="", head="", errors=errors, tests=())


def failure_for(error: Exception) -> Report:
    """The log is told too."""
    why = str(error) if isinstance(error, UserError | OSError) else traceback.format_exc()
    why = redacted(why)
    print(f"fastci: {why}", flush=True)
    return failure(why)
