"""The pull request comment. Text that GitHub could read as markup stands in code."""

import re
from functools import cache

import jinja2

from fastci_action.report import templating, wording
from fastci_action.report.model import Report
from fastci_action.report.sections import Sections
from fastci_action.support.text import printable

# GitHub refuses more than 65,536 characters. The rest is for the hidden marker.
LIMIT = 65_000
# A job summary holds 1 MiB, and a character has up to 4 bytes.
SUMMARY_LIMIT = 250_000
_CHARACTERS_A_ROW = 1300

# A command that FastCI's own sentence quotes; or a word, apart from the punctuation around it.
_WORD = re.compile(r"(?:`(fastci [\w -]+)`|(\(?)(\S+?))([).,;:]*)(?!\S)")
# Backslashes would not do for these: GitHub links mentions and issues after it has read Markdown.
_MARKUP = re.compile(
    r"""[^\w.,;:()/'"%+=?-]"""
    r"|(?<![^\W_])_|_(?![^\W_])"  # emphasis, which an underscore within a name is not
    r"|(?i:www\b|[0-9a-f]{7}|gh-)|://|[A-Z]-"  # an address, a commit, an issue or a ticket
    r"|:[\w+-]+:"  # an emoji
)


def render(report: Report, limit: int = LIMIT) -> str:
    """Drops rows until it fits, and says how many."""
    sections, rows = Sections(report), limit // _CHARACTERS_A_ROW
    while len(text := _template().render(report=report, of=sections, rows=rows)) > limit and rows:
        rows = min(rows * 3 // 4, rows * limit // len(text) + 1)
    return text


@cache
def _template() -> jinja2.Template:
    return templating.template("comment.md.j2", prose=prose, code=code, cell=cell, block=block)


def prose(text: str, most: int = 300) -> str:
    """Plain text, but for the words that could be read as more, which become code spans."""

    def inert(word: re.Match[str]) -> str:
        command, before, middle, after = word.groups("")
        starts_a_list = not word.start() and not (word[0][0].isalpha() or word[0].isdecimal())
        if command or starts_a_list or _MARKUP.search(word[0]):
            return before + code(command or middle, most + 1) + after
        return word[0]

    return _WORD.sub(inert, _one_line(text, most))


def code(text: str, most: int = 300) -> str:
    text = _one_line(text, most) or " "
    fence = _fence(text, 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def cell(markdown: str) -> str:
    """A pipe ends a table cell even inside a code span."""
    return markdown.replace("|", "\\|")


def block(text: str, most: int = 3000, language: str = "text") -> str:
    """Keeps the end, where the error is."""
    text = wording.plain(text)
    text = text if len(text) <= most else "…" + text[-most:]
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _one_line(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
