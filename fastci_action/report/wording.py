"""The phrases that the forms of a report share."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby

from fastci_action.evidence.model import Calibration
from fastci_action.execute import tracebacks
from fastci_action.report.model import Coverage, Entry, FileDelta, Report, Suspect
from fastci_action.support.text import plural
from fastci_action.support.text import size as size

_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]")
_WHY_DEFERRED = ("over the budget", "after a failure")
_STANDINGS = {
    "unchecked": "has not checked the change",
    "partly-checked": "has not checked all of the change",
}


def plain(text: str) -> str:
    """Keeps lines and tabs, but no colour, nor anything else that XML forbids."""
    return _CONTROLS.sub("", text)


def verdict(report: Report) -> str:
    """Counts everything that was not simply run and passed."""
    ran = [entry for entry in report.tests if entry.decision == "run"]
    outcomes = Counter(entry.outcome for entry in ran)
    decisions = Counter(entry.decision for entry in report.tests)
    newly_skipped = sum(entry.newly_skips for entry in ran)
    simulated = sum(entry.simulated for entry in ran if entry.outcome == "passed")
    allowed = sum(entry.allowed for entry in ran)
    old = sum(entry.is_old_failure for entry in ran)
    counts = {
        "to run": outcomes[None],
        "newly failed" if old else "failed": outcomes["failed"] - allowed - old,
        "already failing on the base": old,
        "allowed to fail": allowed,
        "escaped from a pull request": sum(entry.escaped for entry in ran),
        "without a result": outcomes["missing"],
        "passed" + f" ({simulated:,} on simulated GPUs)" * bool(simulated): outcomes["passed"],
        "of them only without GPUs": sum(bool(entry.simulated_failure) for entry in ran),
        "of them only in the recorded order": sum(entry.blame == "order" for entry in ran),
        "newly skipped": newly_skipped,
        "skipped": outcomes["skipped"] + outcomes["xfailed"] - newly_skipped,
        "left for a real GPU": outcomes["needs-gpu"],
        "deferred": outcomes["deferred"],
        "reduced": sum(bool(entry.workload) for entry in ran),
        "pruned": decisions["pruned"],
        "unaffected": decisions["unaffected"],
    }
    parts = [plural(len(report.errors), "error")] * bool(report.errors)
    parts += [f"{number:,} {label}" for label, number in counts.items() if number]
    if not ran and not report.errors:
        parts = [f"no test is affected (of {len(report.tests):,})"]
    shard = f" shard {report.shard}" * bool(report.shard)
    return f"FastCI {_STANDINGS.get(report.standing, report.verdict)}{shard}: {', '.join(parts)}"


def emoji(report: Report) -> str:
    return {"passed": "✅", "failed": "❌", "planned": "📋"}.get(report.standing, "⚠️")


def suspect_heading(suspect: Suspect, failures: int) -> str:
    """What goes before the suspect's location."""
    is_line = suspect.location.rpartition(":")[2].isdecimal()
    what = "the changed line" if is_line else "the change to"
    what = "the code removed at" if suspect.is_removal and is_line else what
    return f"{plural(failures, 'failure')} reach{'es' * (failures == 1)} {what}"


def recorded(tests: int, counts: Mapping[str, int]) -> str:
    parts = ", ".join(f"{number:,} {label}" for label, number in counts.items() if number)
    parts = parts.replace("needs-gpu", "left for a real GPU")
    return f"FastCI recorded {plural(tests, 'test')}{': ' * bool(parts)}{parts}"


def shadow(report: Report) -> str:
    """What FastCI alone would have made of it."""
    if not report.shadow:
        return ""
    missed = plural(report.shadow.missed, "failure")
    if report.shadow.verdict == "passed":
        said = (
            f"passed, and missed {missed}" if report.shadow.missed else "passed, and missed nothing"
        )
    else:
        said = "failed too" + f", without seeing {missed}" * bool(report.shadow.missed)
    spared = Counter(_spared(entry) for entry in report.tests if entry.spared)
    counts = ", ".join(f"{number:,} {why}" for why, number in spared.most_common())
    of = f" Of {plural(len(report.tests), 'test')} it had {counts}." * bool(counts)
    return f"Shadow mode ran every test. FastCI alone would have {said}.{of}"


def _spared(entry: Entry) -> str | None:
    """The JSON keeps the value that it was released with."""
    return "reduced" if entry.spared == "shrunk" else entry.spared


def evidence_warning(report: Report) -> str:
    """A warning, if nothing has been recording."""
    state = {"none": "There is no evidence", "stale": "The evidence is old"}.get(
        report.evidence or ""
    )
    return (
        f"{state}, so more tests run than need to. Nothing seems to be recording: "
        "run FastCI on each push to the default branch."
    ) * bool(state)


def result(entry: Entry) -> str:
    labels = [
        "simulated" * entry.simulated,
        "also on the base" * (entry.outcome == entry.base_outcome == "failed"),
        "flaky" * (entry.blame == "flaky"),
        "depends on order" * (entry.blame == "order"),
        "allowed" * entry.allowed,
        "escaped" * entry.escaped,
        f"missed: {_spared(entry)}" * entry.was_missed,
        entry.message * (entry.outcome == "deferred" and entry.message in _WHY_DEFERRED),
        "only without GPUs" * bool(entry.simulated_failure),
        "passed on the base" * entry.newly_skips,
        "reduced" * bool(entry.workload),
    ]
    said = ", ".join(filter(None, labels))
    if entry.outcome == "needs-gpu":
        return "needs a real GPU"
    return (entry.outcome or entry.decision) + f" ({said})" * bool(said)


def reason(report: Report, entry: Entry) -> str:
    """One that holds for every test is in the notes already."""
    return "every test runs" if any(entry.reason in note for note in report.notes) else entry.reason


def workload(entry: Entry | Calibration) -> str:
    return ", ".join(
        f"{name}={small} (of {full})" for name, (full, small) in entry.workload.items()
    )


def memory(entry: Entry) -> str:
    """A test's peak of simulated GPU memory, beside the base's where that is comparable."""
    if not entry.peak_gpu_bytes:
        return ""
    peak, base = entry.peak_gpu_bytes, entry.base_peak_gpu_bytes
    if not base or not entry.is_comparable:
        return size(peak)
    change = round(100 * peak / base - 100)
    return f"{size(peak)} ({f'{change:+}% on' if change else 'as on'} the base)"


def communication(entry: Entry) -> list[str]:
    """Its collectives, bytes and simulated time, each from the base's."""
    base, head = entry.base_communication, entry.communication
    assert base
    assert head
    return [
        _change(base.collectives, head.collectives, "{:,}".format),
        _change(base.bytes, head.bytes, size),
        _change(base.simulated_s, head.simulated_s, short_duration),
    ]


def memory_change(entry: Entry) -> str:
    return _change(entry.base_peak_gpu_bytes or 0, entry.peak_gpu_bytes or 0, size)


def _change(base: float, head: float, show: Callable[[float], str]) -> str:
    if show(base) == show(head):
        return show(head)
    return f"{show(base)} → {show(head)}" + (f" ({head / base - 1:+.0%})" if base else "")


def short_duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return duration(seconds)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:g}%"


def delta(coverage: Coverage | FileDelta) -> str:
    if coverage.base_percent is None or coverage.head_percent is None:
        return ""
    return f" ({round(coverage.head_percent - coverage.base_percent, 2):+g})"


def savings(report: Report) -> list[str]:
    """Each counts all of the command's time, and the full suite's start-up."""
    alone = report.shadow or report
    used, whole = alone.elapsed_seconds, report.full_suite_seconds
    if used is None:
        return []
    took = "FastCI alone took" if report.shadow else "Took"
    if not whole:
        return [f"{took} {duration(used)}"]
    lines = [f"{took} {_against(used, whole, bool(report.shadow))}"]
    spent, full = alone.spent, report.full_suite
    if spent and full and full.gpu_seconds > 0 and full.seconds > 0:
        gpus = full.gpu_seconds / full.seconds  # the suite's mean, held for all of either time
        label = "GPU time" + " (simulated)" * bool(report.simulated_gpus)
        used = spent.gpu_seconds + gpus * max(used - spent.seconds, 0)
        lines.append(f"{label}: {_against(used, gpus * whole, bool(report.shadow))}")
    return lines


def _against(used: float, whole: float, is_shadow: bool) -> str:
    saved = "would have been saved" if is_shadow else "saved"
    share = int(100 - 100 * (used / whole)) if 0 <= used < whole < math.inf else 0
    gain = f"{duration(whole - used)} {saved} ({share}%)" if share else f"nothing {saved}"
    return f"{duration(used)}, against about {duration(whole)} for the full suite: {gain}"


def spans(lines: list[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    runs = (
        [line for _, line in run] for _, run in groupby(enumerate(lines), lambda p: p[1] - p[0])
    )
    return [(run[0], run[-1]) for run in runs]


def span(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)


def ranges(lines: list[int]) -> str:
    """3-5, 9"""
    return ", ".join(span(*each) for each in spans(lines))


def failure(entry: Entry) -> str:
    """The root cause, if there is a diagnosis."""
    found = next(iter(entry.diagnoses), None)
    return f"{found.kind.capitalize()}: {found.message}" if found else _error(entry.message)


def short_error(entry: Entry) -> str:
    """The error without the diff that pytest adds, which cannot be read on one line."""
    said = failure(entry)
    first = tracebacks.first_line(said)
    return first if re.match(r"(AssertionError: )?assert ", first) else said


def _error(message: str) -> str:
    """A spawned process's own, which its traceback would push out of sight."""
    raised = tracebacks.is_relayed(message) and tracebacks.last_raised(message)
    return f"{raised} (in a child process)" if raised else message


def warning(entry: Entry) -> str:
    """Why a test that does not fail the run still deserves a look, if it does."""
    if entry.simulated_failure:
        return f"on simulated GPUs: {entry.simulated_failure}"
    if entry.blame == "order":
        return "it fails unless the tests recorded before it run first"
    return (failure(entry) or "no message") * (entry.allowed or entry.newly_skips)


def ranks(numbers: tuple[int, ...]) -> str:
    return f"rank{'s' * (len(numbers) != 1)} {ranges(sorted(numbers))}"
