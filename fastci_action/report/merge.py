"""Joins the reports of several suites on one commit."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from fastci_action.coverage_delta import merged_coverage
from fastci_action.errors import UserError
from fastci_action.report.files import LARGEST_REPORT, read_report
from fastci_action.report.model import Cost, Coverage, Report

_UNMERGEABLE = (
    "There is no coverage, as a report lacks its lines. "
    "`fastci run` writes them when its store holds several suites."
)


def read_merged(paths: Iterable[Path]) -> Report:
    """A report with no name goes by its file's."""
    files = list({path.resolve(): path for path in paths}.values())
    if strays := [path for path in files if not path.is_file()]:
        raise UserError(f"{strays[0]} is no file, so it is no report")
    if sum(path.stat().st_size for path in files) > LARGEST_REPORT:
        raise UserError(f"reports may not be larger than {LARGEST_REPORT >> 20} MiB in all")
    suites: dict[str, Report] = {}
    for path in files:
        report = read_report(path)
        name = report.name or path.stem
        while name in suites:
            name += "'"
        suites[name] = report
    return merged(suites) if len(suites) > 1 else report


def merged(suites: Mapping[str, Report]) -> Report:
    reports = suites.values()
    tested = [report for report in reports if report.head]  # the others are only an error
    if len(heads := sorted({report.head for report in tested})) > 1:
        raise UserError(f"the reports are of different commits: {heads[0]:.12} and {heads[1]:.12}")
    without_simulation = {
        entry.id
        for report in reports
        for entry in report.tests
        if not report.simulated_gpus and entry.outcome in ("passed", "failed")
    }
    tests = [
        replace(entry, suite=entry.suite or name)
        for name, report in suites.items()
        for entry in report.tests
        if not (entry.outcome == "needs-gpu" and entry.id in without_simulation)
    ]
    has_lines = all(report.coverage.lines is not None for report in tested)
    notes = [f"{name}: {note}" for name, report in suites.items() for note in report.notes]
    return Report(
        verdict=min((each.verdict for each in reports), key=("failed", "planned", "passed").index),
        base=tested[0].base if tested else "",
        head=tested[0].head if tested else "",
        simulated_gpus=max(report.simulated_gpus for report in reports),
        notes=(*notes, *[_UNMERGEABLE] * (not has_lines)),
        errors=tuple(f"{name}: {error}" for name, each in suites.items() for error in each.errors),
        coverage=merged_coverage([each.coverage for each in tested]) if has_lines else Coverage(),
        spent=_total([report.spent for report in reports]),
        full_suite=_total([report.full_suite for report in reports]),
        tests=tuple(sorted(tests, key=lambda entry: entry.sort_key)),
    )


def _total(costs: list[Cost | None]) -> Cost | None:
    known = [cost for cost in costs if cost]
    if len(known) < len(costs):
        return None
    return Cost(sum(cost.seconds for cost in known), sum(cost.gpu_seconds for cost in known))
