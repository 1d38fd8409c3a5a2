"""The pull request comment. All of the user's text goes into code spans and code blocks."""

import re
from functools import cache

import jinja2

from fastci_action.report import templating, wording
from fastci_action.report.model import Report
from fastci_action.report.sections import Sections

# GitHub refuses more than 65,536 characters. The rest is for the hidden marker.
LIMIT = 65_000
# A job summary holds 1 MiB, and a character has up to 4 bytes.
SUMMARY_LIMIT = 250_000
_CHARACTERS_A_ROW = 1300


def render(report: Report, limit: int = LIMIT) -> str:
    """Drops rows until it fits, and says how many."""
    sections, rows = Sections(report), limit // _CHARACTERS_A_ROW
    while len(text := _template().render(report=report, of=sections, rows=rows)) > limit and rows:
        rows = min(rows * 3 // 4, rows * limit // len(text) + 1)
    return text


@cache
def _template() -> jinja2.Template:
    return templating.template("comment.md.j2", code=code, cell=cell, block=block)


def code(text: str, most: int = 300) -> str:
    text = wording.printable(text) or " "
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-most // 2 :]}"
    fence = _fence(text, 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def cell(text: str) -> str:
    """A pipe ends a table cell even inside a code span."""
    return code(text).replace("|", "\\|")


def block(text: str, most: int = 3000, language: str = "text") -> str:
    """Keeps the end, where the error is."""
    text = wording.plain(text)
    text = text if len(text) <= most else "…" + text[-most:]
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
