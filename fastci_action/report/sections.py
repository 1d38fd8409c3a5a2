"""Sorts a report's tests by what a reviewer would do about them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastci_action.report import training, wording
from fastci_action.report.model import Entry, Report, Suspect

_NOTABLE_CHANGE = 0.05  # in simulated time or memory; counts and bytes are exact


class FailureGroup(NamedTuple):
    """Failures that seem to have one cause."""

    suspect: Suspect | None
    by_error: list[list[Entry]]  # in each, one kind of error at one line

    @property
    def tests(self) -> list[Entry]:
        return [entry for alike in self.by_error for entry in alike]


class Sections:
    def __init__(self, report: Report) -> None:
        selected = [entry for entry in report.tests if entry.decision == "run"]
        self.ran = [entry for entry in selected if entry.outcome not in ("needs-gpu", "deferred")]
        self.by_error = _by_error(entry for entry in report.tests if entry.fails_the_run)
        self.groups, self.on_base = group_failures(report.tests)
        self.warnings = [e for e in self.ran if not e.fails_the_run and wording.warning(e)]
        self.costs = sorted(filter(_costs_differ, self.ran), key=_growth, reverse=True)
        self.changes, self.known_faults = (
            training.changes(self.ran),
            training.known_faults(self.ran),
        )
        self.numerics = training.numerics(self.ran)
        self.deferred = [entry for entry in selected if entry.outcome == "deferred"]
        self.reduced = [entry for entry in self.ran if entry.workload]
        self.pruned = [entry for entry in report.tests if entry.decision == "pruned"]
        coverage = report.coverage
        self.files = sorted(
            coverage.files.items(), key=lambda file: -len(coverage.uncovered.get(file[0], ()))
        )


def file_and_line(location: str) -> tuple[str, int]:
    """The line is 0 for a whole file."""
    file, _, line = location.rpartition(":")
    return (file, int(line)) if file and re.fullmatch("[0-9]{1,9}", line) else (location, 0)


def group_failures(tests: Sequence[Entry]) -> tuple[list[FailureGroup], list[list[Entry]]]:
    """Those to tell in full; and the failures that the base has too, unless they are all."""
    new = [entry for entry in tests if entry.is_new_failure]
    old = [entry for entry in tests if entry.is_old_failure]
    by_suspect = defaultdict(list)
    for number, alike in enumerate(_by_error(new or old)):
        # The same error at the same line has one cause, whatever else its tests reach.
        suspects = {entry.suspect for entry in alike}
        suspect = suspects.pop() if len(suspects) == 1 else None
        by_suspect[suspect, 0 if suspect else number].append(alike)
    found = [FailureGroup(suspect, each) for (suspect, _), each in by_suspect.items()]
    return found, _by_error(old) if new else []


def _by_error(failures: Iterable[Entry]) -> list[list[Entry]]:
    """One kind of error at one line is told once. What the change broke comes first, and of that
    what has a diagnosis."""
    alike = defaultdict(list)
    for entry in failures:
        said = wording.failure(entry)
        has_line = file_and_line(entry.location or "")[1]
        kind = said.partition(":")[0].partition(" ")[0] if has_line else said
        alike[(entry.is_old_failure, entry.blame == "flaky"), entry.location, kind].append(entry)
    order = sorted(alike, key=lambda key: (key[0], not alike[key][0].diagnoses))
    return [alike[key] for key in order]


def _costs_differ(entry: Entry) -> bool:
    base, head = entry.base_communication, entry.communication
    if not (entry.is_comparable and entry.simulated and base and head):
        return False
    is_same_traffic = (base.collectives, base.bytes) == (head.collectives, head.bytes)
    return not is_same_traffic or any(abs(each) >= _NOTABLE_CHANGE for each in _changes(entry))


def _growth(entry: Entry) -> float:
    return max(_changes(entry))


def _changes(entry: Entry) -> list[float]:
    base, head = entry.base_communication, entry.communication
    assert base
    assert head
    pairs = [
        (base.simulated_s, head.simulated_s),
        (entry.base_peak_gpu_bytes or 0, entry.peak_gpu_bytes or 0),
    ]
    return [after / before - 1 if before else float(bool(after)) for before, after in pairs]
