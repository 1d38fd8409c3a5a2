"""`fastci diagnose`: the culprit in the dumps or traces of a real job."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from c4.dumps import Unreadable, diagnose_folder
from fastci_action.errors import UserError
from fastci_action.report.diagnosis import describe
from fastci_action.report.files import write_json
from fastci_action.support.redaction import redacted
from fastci_action.support.text import plural, printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="Flight Recorder dumps or timing traces of one job"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")


def main(arguments: Namespace) -> int:
    try:
        findings = redacted(diagnose_folder(arguments.folder))
    except Unreadable as error:
        raise UserError("\n  ".join(map(printable, str(error).splitlines()))) from error
    for each in findings.skipped:
        print(printable(f"fastci: skipped {each.file}: {each.reason}"), file=sys.stderr)
    verdicts = [describe(found) for found in findings.diagnoses]
    healthy = f"No fault shows in the records of {plural(findings.ranks_read, 'rank')}."
    print(*verdicts or [healthy], *map(printable, findings.notes), sep="\n")
    if arguments.json:
        write_json(arguments.json, {"format": 1, **vars(findings)})
    return int(bool(findings.diagnoses))
