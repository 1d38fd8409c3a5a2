"""`fastci comment`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastci_action.github.comments import Destination, publish
from fastci_action.report.files import read_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("report", type=Path, metavar="REPORT", help="what `run --json` wrote")
    parser.add_argument("--pull-request", type=int, required=True, metavar="NUMBER")
    parser.add_argument("--name", default="", help="keeps this comment apart from other suites'")
    parser.add_argument(
        "--author", default="github-actions[bot]", help="the login that GITHUB_TOKEN posts as"
    )


def main(arguments: Namespace) -> int:
    destination = Destination(arguments.pull_request, arguments.name, arguments.author)
    print(publish(read_report(arguments.report), destination))
    return 0
