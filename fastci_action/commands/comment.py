"""`fastci comment`"""

import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from fastci_action.errors import UserError
from fastci_action.publish.comments import post
from fastci_action.publish.origin import Origin, current_origin
from fastci_action.publish.thread import WORKFLOW_LOGIN, Thread
from fastci_action.report.markdown import render
from fastci_action.report.merge import read_merged


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "reports",
        type=Path,
        nargs="+",
        metavar="REPORT",
        help="what `run --json` wrote; several become one comment",
    )
    parser.add_argument(
        "--pull-request",
        type=int,
        metavar="NUMBER",
        help="default: that of the workflow's pull_request or workflow_run event",
    )
    parser.add_argument("--name", default="", help="keeps this comment apart from other suites'")
    parser.add_argument(
        "--author", default=WORKFLOW_LOGIN, help="the login that GITHUB_TOKEN posts as"
    )


def main(arguments: Namespace) -> int:
    origin, number = current_origin(), arguments.pull_request
    if number is not None and number < 1:
        raise UserError(f"no pull request has the number {number}")
    if number and not (origin and origin.pull_request == number):
        origin = Origin(number)
    if not origin:
        raise UserError("no event names a pull request here, so pass --pull-request NUMBER")
    report = replace(read_merged(arguments.reports), name=arguments.name)
    if origin.head and shutil.which("git"):  # without which GitPython cannot be imported
        from fastci_action.publish.trial_merge import at_head

        report = at_head(report, origin.head)
    print(post(Thread(origin, arguments.name, arguments.author), render(report)))
    return 0
