"""Writes results where the user asked for them, and reads a report back."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fastci_action.report.model import FORMAT, Report
from fastci_action.support.redaction import MASK, redacted
from fastci_action.support.versioned_json import read_stored

# The plugin puts a variable's name in place of its value, and redaction a mask in place of others.
_MASKED = re.compile(rf"\$\{{\w+\}}|{re.escape(MASK)}")


def write_report(
    report: Report,
    json: Path | None,
    markdown: Path | None,
    needs_gpu: Path | None = None,
    junit: Path | None = None,
    html: Path | None = None,
) -> None:
    if needs_gpu:
        _write(needs_gpu, ids_for_real_gpus(report).encode())
    if json:
        write_json(json, report)
    if markdown:
        from fastci_action.report.markdown import render  # jinja2 is slow to import

        _write(markdown, render(report).encode())
    if junit:
        from fastci_action.report.junit import junit_xml

        _write(junit, junit_xml(report))
    if html:
        from fastci_action.report.page import render_page

        _write(html, render_page(report).encode())


def ids_for_real_gpus(report: Report) -> str:
    return id_list(entry.id for entry in report.for_real_gpus)


def id_list(tests: Iterable[str]) -> str:
    """One a line, as `pytest @FILE` reads them. A command is no test that pytest could name."""
    ids = (runnable(test) for test in redacted(list(tests)) if not test.startswith("commands::"))
    return "".join(f"{test}\n" for test in dict.fromkeys(ids))


def runnable(test: str) -> str:
    """With a secret masked in it, an id names no test. The function or file around it does."""
    before = _MASKED.split(test)[0]
    if before == test:
        return test
    return before.partition("[")[0] if "[" in before else before.rpartition("::")[0] or test


def write_json(path: Path, value: object) -> None:
    _write(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def read_report(path: Path) -> Report:
    return read_stored(path, Report, FORMAT, "fastci run --json")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
