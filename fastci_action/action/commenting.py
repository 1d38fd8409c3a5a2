"""The last step: it hands the comment's text to the poster."""

from pathlib import Path

from fastci_action.action import poster
from fastci_action.action.suite import input_text
from fastci_action.publish import workflow
from fastci_action.report.files import read_report
from fastci_action.report.markdown import render
from fastci_action.support.redaction import redacted


def comment() -> int:
    """A failure to post never changes the verdict, and the summary has the report."""
    try:
        file = input_text("report")
        print(poster.send(Path(input_text("poster")), file and render(read_report(Path(file)))))
    except Exception as error:
        print(workflow.annotation("warning", "FastCI", redacted(str(error))))
    return 0
