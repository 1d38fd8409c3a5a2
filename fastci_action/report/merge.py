"""Joins the reports of several shards or suites on one commit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fastci_action.errors import UserError
from fastci_action.report.coverage_delta import merged_coverage
from fastci_action.report.coverage_floor import shortfall
from fastci_action.report.files import read_report
from fastci_action.report.model import Cost, Coverage, Entry, Report, Shadow
from fastci_action.shards.model import gaps_in
from fastci_action.support.redaction import redacted
from fastci_action.support.versioned_json import LARGEST_FILE

_UNMERGEABLE = (
    "There is no coverage, as a report lacks its lines. "
    "`fastci run` writes them when its store holds several suites."
)


def read_merged(paths: Iterable[Path]) -> Report:
    """A report with no name goes by its file's."""
    files = list({path.resolve(): path for path in paths}.values())
    if strays := [path for path in files if not path.is_file()]:
        raise UserError(f"{strays[0]} is no file, so it is no report")
    if sum(path.stat().st_size for path in files) > LARGEST_FILE:
        raise UserError(f"reports may not be larger than {LARGEST_FILE >> 20} MiB in all")
    suites: dict[str, Report] = {}
    shards = defaultdict(list)

    def add(name: str, report: Report) -> None:
        while name in suites:
            name += "'"
        suites[name] = report

    for path in files:
        report = read_report(path)
        if report.shard:
            shards[report.name].append(report)
        else:
            add(report.name or path.stem, report)
    for name, reports in shards.items():
        add(name or "shards", of_shards(reports))
    return redacted(of_suites(suites) if len(suites) > 1 else suites.popitem()[1])


def of_shards(reports: Sequence[Report]) -> Report:
    gaps = gaps_in([report.shard for report in reports if report.shard])
    whole = _joined(reports)
    if whole.full_suite_seconds:  # one pytest would start once
        startup = max(report.startup_seconds for report in reports)
        seconds = round(whole.full_suite_seconds - whole.startup_seconds + startup, 3)
        whole = replace(whole, full_suite_seconds=seconds, startup_seconds=startup)
    if gaps or not all(report.head for report in reports):  # the figures would be of a part
        whole = replace(failing(whole, *gaps), coverage=Coverage(lines={}))
        whole = replace(whole, full_suite=None, full_suite_seconds=None)
    elif errors := shortfall(*(report.coverage.floor for report in reports)):
        whole = failing(whole, *errors)
    recorded_at = {report.recorded_at for report in reports}
    firsts = [each.first_failure_seconds for each in reports if each.first_failure_seconds]
    return replace(
        whole,
        name=reports[0].name,
        recorded_at=recorded_at.pop() if len(recorded_at) == 1 else None,
        first_failure_seconds=min(firsts, default=None),
    )


def of_suites(suites: Mapping[str, Report]) -> Report:
    without_simulation = {
        entry.id
        for report in suites.values()
        for entry in report.tests
        if not report.simulated_gpus and _is_settled(entry)
    }

    def named(name: str, report: Report) -> Report:
        return replace(
            report,
            notes=tuple(f"{name}: {note}" for note in report.notes),
            errors=tuple(f"{name}: {error}" for error in report.errors),
            tests=tuple(
                replace(entry, suite=entry.suite or name)
                for entry in report.tests
                if not (entry.outcome == "needs-gpu" and entry.id in without_simulation)
            ),
        )

    return _joined([named(*each) for each in suites.items()])


def failing(report: Report, *errors: str) -> Report:
    """For what FastCI alone would have failed the run too."""
    shadow = report.shadow and replace(report.shadow, verdict="failed")
    return replace(report, verdict="failed", errors=(*errors, *report.errors), shadow=shadow)


def lost_its_coverage(report: Report) -> bool:
    return any(note.endswith(_UNMERGEABLE) for note in report.notes)


def _is_settled(entry: Entry) -> bool:
    is_vouched_for = entry.decision != "run" and entry.base_outcome == "passed"
    return is_vouched_for or entry.outcome in ("passed", "failed")


def _joined(reports: Sequence[Report]) -> Report:
    tested = [report for report in reports if report.head]  # the others are only an error
    if len(heads := sorted({report.head for report in tested})) > 1:
        raise UserError(f"the reports are of different commits: {heads[0]:.12} and {heads[1]:.12}")
    has_lines = all(report.coverage.lines is not None for report in tested)
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    states = [report.evidence for report in reports if report.evidence]
    tests = (entry for report in reports for entry in report.tests)
    reached = (each for report in reports for each in report.reached)
    checked_last = {each.location: each for each in sorted(reached, key=lambda each: each.checked)}
    return Report(
        verdict=min((each.verdict for each in reports), key=("failed", "planned", "passed").index),
        base=tested[0].base if tested else "",
        head=tested[0].head if tested else "",
        evidence=min(states, key=("none", "stale", "recent").index, default=None),
        shadow=_shadow(reports),
        simulated_gpus=max(report.simulated_gpus for report in reports),
        notes=(*notes, *[_UNMERGEABLE] * (not has_lines)),
        errors=tuple(dict.fromkeys(error for report in reports for error in report.errors)),
        coverage=merged_coverage([each.coverage for each in tested]) if has_lines else Coverage(),
        reached=tuple(checked_last.values()),
        elapsed_seconds=_sum([report.elapsed_seconds for report in reports]),
        full_suite_seconds=_sum([report.full_suite_seconds for report in reports]),
        startup_seconds=sum(report.startup_seconds for report in reports),
        spent=_total([report.spent for report in reports]),
        full_suite=_total([report.full_suite for report in reports]),
        tests=tuple(sorted(tests, key=lambda entry: entry.sort_key)),
    )


def _shadow(reports: Sequence[Report]) -> Shadow | None:
    """A report that is not of shadow mode is FastCI's alone."""
    if not any(report.shadow for report in reports):
        return None
    alone = [report.shadow or report for report in reports]
    return Shadow(
        "failed" if any(each.verdict == "failed" for each in alone) else "passed",
        _total([each.spent or Cost() for each in alone]) or Cost(),
        sum(report.shadow.missed for report in reports if report.shadow),
        _sum([each.elapsed_seconds for each in alone]),
    )


def _sum(seconds: list[float | None]) -> float | None:
    return None if None in seconds else round(sum(filter(None, seconds)), 3)


def _total(costs: list[Cost | None]) -> Cost | None:
    known = [cost for cost in costs if cost]
    if len(known) < len(costs):
        return None
    return Cost(sum(cost.seconds for cost in known), sum(cost.gpu_seconds for cost in known))
