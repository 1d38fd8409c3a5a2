"""`fastci merge`"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastci_action.errors import UserError
from fastci_action.project.settings import load_settings
from fastci_action.record import PENDING
from fastci_action.record.parts import Merged, merge_parts
from fastci_action.report import wording
from fastci_action.report.files import write_report
from fastci_action.report.merge import read_merged
from fastci_action.report.terminal import Terminal
from fastci_action.support.text import printable

_FORMS = {
    "--json": "write the report as JSON",
    "--markdown": "write the comment",
    "--needs-gpu": "list the tests that need a real GPU, for `pytest @FILE`",
    "--junit": "write the report as JUnit XML",
    "--html": "write the report as a web page",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="files from `run --json`, or folders from `record --part`",
    )
    parser.add_argument(
        "--store", type=Path, metavar="DIR", help="where parts are merged (default: .fastci)"
    )
    for flag, summary in _FORMS.items():
        parser.add_argument(flag, type=Path, metavar="FILE", help=summary)


def main(arguments: Namespace) -> int:
    paths: list[Path] = list({path.resolve(): path for path in arguments.paths}.values())
    forms = [vars(arguments)[flag[2:].replace("-", "_")] for flag in _FORMS]
    if not any(path.is_dir() for path in paths):
        report = read_merged(paths)
        Terminal().report(report)
        write_report(report, *forms)
        return int(report.verdict != "passed")
    if any(forms) or any(path.is_file() for path in paths):
        raise UserError("parts of a recording make no report, and cannot be merged with one")
    return merge_and_show(paths, Path(load_settings(Path.cwd(), arguments).store))[0]


def merge_and_show(parts: Sequence[Path], store: Path) -> tuple[int, Merged]:
    """With the exit status."""
    merged, terminal = merge_parts(parts, store), Terminal()
    terminal.errors(merged.errors)
    outcomes = {test: merged.tests[test].outcome or "" for test in merged.ran}
    failures = [test for test in outcomes if outcomes[test] == "failed"]
    for test in failures:
        terminal.line(printable(f"{test} failed"), "bold red")
    pending = sum(each.blind_spot == PENDING for each in merged.tests.values())
    counts = {
        **Counter[str](outcomes.values()),
        "unaffected": len(merged.tests) - len(outcomes) - pending,
        "left for the next recording": pending,
    }
    terminal.line(wording.recorded(len(merged.tests), counts), "bold")
    return int(bool(failures or merged.errors)), merged
