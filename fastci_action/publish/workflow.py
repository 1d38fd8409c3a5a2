"""What a step can tell the runner: annotations, outputs and the job summary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from secrets import token_hex

from fastci_action.report import wording
from fastci_action.report.markdown import SUMMARY_LIMIT, render
from fastci_action.report.model import Report
from fastci_action.report.sections import Sections, file_and_line
from fastci_action.support.text import plural, printable

# The runner keeps 10 of each level for a whole action. One warning may be about the comment.
_MOST = {"error": 10, "warning": 9, "notice": 10}
_LONGEST_MESSAGE = 3500  # of 4,096 characters
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotation(level: str, title: str, message: str, location: str = "", last: int = 0) -> str:
    file, line = file_and_line(location)
    properties = {"title": printable(title)[:200], "file": file, "line": line}
    listed = ",".join(
        f"{name}={str(value).translate(_IN_PROPERTY)}"
        for name, value in {**properties, "endLine": last}.items()
        if value
    )
    return f"::{level} {listed}::{wording.plain(message)[:_LONGEST_MESSAGE].translate(_IN_MESSAGE)}"


def annotations(report: Report) -> Iterator[str]:
    sections = Sections(report)
    levels = {
        "error": _errors(report, sections),
        "warning": _warnings(report, sections),
        "notice": _notices(sections),
    }
    for level, lines in levels.items():
        yield from islice(lines, _MOST[level])


def _errors(report: Report, sections: Sections) -> Iterator[str]:
    for error in report.errors:
        title, _, output = error.partition("\n")
        yield annotation("error", title, output[-_LONGEST_MESSAGE:] or title)
    for group in sections.groups[: _MOST["error"] // 2]:
        if group.suspect and group.suspect.location != group.tests[0].location:
            message = "\n".join(entry.id for entry in group.tests)
            title = f"{plural(len(group.tests), 'failing test')} reached this change"
            yield annotation("error", title, message, group.suspect.location)
    for first, *others in sections.by_error:
        more = f"{plural(len(others), 'more test')} failed in this way." * bool(others)
        message = "\n\n".join(filter(None, [wording.failure(first)[:2000], more, first.command]))
        title = f"{first.id} {wording.result(first)}"
        yield annotation("error", title, message, first.location or "")


def _warnings(report: Report, sections: Sections) -> Iterator[str]:
    if report.verdict == "passed":
        for location in report.unchecked[: _MOST["warning"] // 2]:
            message = "No test that reaches this change ran to a result."
            yield annotation("warning", "Not checked", message, location)
    for entry in sections.warnings[: _MOST["warning"] // 2]:
        title = f"{entry.id} {wording.result(entry)}"
        yield annotation("warning", title, wording.warning(entry), entry.location or "")
    for path, lines in report.coverage.uncovered.items():
        for first, last in wording.spans(lines):
            message = f"No test ran {'this line' if first == last else 'these lines'}."
            yield annotation("warning", "Not covered", message, f"{path}:{first}", last)


def _notices(sections: Sections) -> Iterator[str]:
    for entry in sections.costs:
        message = "Collectives: {}\nBytes: {}\nTime: {}\nPeak memory: {}".format(
            *wording.communication(entry), wording.memory_change(entry)
        )
        yield annotation("notice", f"{entry.id}, simulated", message, entry.location or "")


def add_summary(report: Report) -> None:
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(render(report, SUMMARY_LIMIT))


def set_outputs(**outputs: object) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        for name, value in outputs.items():
            delimiter = token_hex(16)
            file.write(f"{name}<<{delimiter}\n{value}\n{delimiter}\n")


@contextmanager
def commands_stopped() -> Iterator[None]:
    """So that a test's name or output cannot issue a workflow command."""
    token = token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)
