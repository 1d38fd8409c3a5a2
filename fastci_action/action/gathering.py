"""The input `reports`: several suites' reports become one."""

from glob import glob
from pathlib import Path

from fastci_action.action import inputs
from fastci_action.action.events import current_job, has_relayed_run_failed, is_relayed
from fastci_action.errors import UserError
from fastci_action.publish.trial_merge import at_head
from fastci_action.report.files import read_report, write_json
from fastci_action.report.merge import failing, read_merged
from fastci_action.report.model import Report
from fastci_action.support.text import plural

_NOT_ALL = "The workflow failed although these reports pass, so a suite may have left no report."


def matches(patterns: str) -> dict[str, list[str]]:
    lines = filter(None, map(str.strip, patterns.splitlines()))
    return {pattern: sorted(glob(pattern, recursive=True)) for pattern in lines}


def gather(patterns: str) -> Report:
    files: list[Path] = []
    jobs = inputs.needed_jobs()
    failed = ", ".join(name for name, result in jobs.items() if result != "success")
    for pattern, found in matches(patterns).items():
        if not found:
            raise UserError(f"no report matches {pattern}" + f". Failed: {failed}" * bool(failed))
        files += map(Path, found)
    files = list({file.resolve(): file for file in files}.values())
    report = read_merged(_of_head(file, number) for number, file in enumerate(files))
    if len(jobs) > len(files):
        ran = f"{plural(len(jobs), 'job')} ran, and left {plural(len(files), 'report')}"
        return failing(report, f"A suite left no report: {ran} ({', '.join(jobs)})")
    if report.verdict != "passed":
        return report
    if failed:
        return failing(report, f"No report says why these jobs did not pass: {failed}")
    return failing(report, _NOT_ALL) if is_relayed() and has_relayed_run_failed() else report


def _of_head(file: Path, number: int) -> Path:
    """A report that `fastci run` wrote is still of the trial merge."""
    if is_relayed() or not (head := current_job().head) or not file.is_file():
        return file
    report = read_report(file)
    if (moved := at_head(report, head)) is report:
        return file
    write_json(copy := inputs.folder() / str(number) / file.name, moved)
    return copy
