"""`fastci diagnose`: the culprit in the dumps or traces of a real job."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from c4 import Diagnosis
from c4.dumps import Unreadable, diagnose_folder
from fastci_action.errors import UserError
from fastci_action.report.files import write_json

_MOST_COHORTS = 4
_MOST_FRAMES = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="Flight Recorder dumps or timing traces of one job"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")


def main(arguments: Namespace) -> int:
    try:
        findings = diagnose_folder(arguments.folder)
    except Unreadable as error:
        raise UserError("\n".join(map(_printable, str(error).splitlines()))) from error
    for each in findings.skipped:
        print(_printable(f"fastci: skipped {each.file}: {each.reason}"), file=sys.stderr)
    verdicts = [line for found in findings.diagnoses for line in _lines(found)]
    healthy = f"No fault shows in the records of {findings.ranks_read:,} ranks."
    for line in [*(verdicts or [healthy]), *findings.notes]:
        print(_printable(line))
    if arguments.json:
        write_json(arguments.json, {"format": 1, **vars(findings)})
    return int(bool(findings.diagnoses))


def _lines(found: Diagnosis) -> Iterator[str]:
    yield f"{found.kind}: {found.message}"
    for cohort in found.cohorts[:_MOST_COHORTS]:
        if cohort.stack:
            others = f" and {len(cohort.ranks) - 1:,} more" * (len(cohort.ranks) > 1)
            yield f"  rank {cohort.ranks[0]}{others}, {cohort.doing}"
            yield from (f"    {frame}" for frame in cohort.stack[-_MOST_FRAMES:])


def _printable(text: str) -> str:
    """A name from a dump must not drive the terminal, nor start a line of its own."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
