"""Coverage of the head, from the tests that ran and the evidence of those that did not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import FORMER, Actor, Evidence, FileCoverage, Use
from fastci_action.report.model import Coverage, FileDelta
from fastci_action.source.countable import Countable
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines, numbers_in

Count = tuple[int, int]  # the statements that ran, and all


def lines_run(uses: Iterable[Use], besides: Collection[Actor] = ()) -> Lines:
    lines = 0
    for use in uses:
        if use.how == "ran" and use.actor != FORMER and use.actor not in besides:
            lines |= use.lines
    return lines


def lines_at_head(
    evidence: Evidence | None,
    diffs: Mapping[str, Diff],
    paths: Iterable[str],
    footprints: Footprints,
    superseded: Collection[Actor],
) -> dict[str, Lines]:
    """For `paths`, and for every other file whose coverage may have moved."""
    lines: dict[str, Lines] = defaultdict(int, dict.fromkeys(paths, 0))
    for footprint in footprints.of.values():
        for path, ran in footprint.ran.items():
            lines[path] |= ran
    if evidence:
        for path in {*lines, *diffs, *evidence.files_used_by(superseded)}:
            carried = lines_run(evidence.uses[path], besides=superseded)
            lines[path] |= diffs[path].carry(carried) if path in diffs else carried
    return lines


def score(countable: Countable, executed: Lines) -> FileCoverage:
    return FileCoverage(countable, countable.among(executed).bit_count())


def percent_of(files: Iterable[FileCoverage]) -> float | None:
    return _percent(map(_count, files))


def coverage_delta(
    base: Mapping[str, FileCoverage],
    countables: Mapping[str, Countable],
    executed: Mapping[str, Lines],
    changed_lines: Mapping[str, Lines],
) -> Coverage:
    patch, uncovered = {}, {}
    for path in sorted(changed_lines.keys() & countables.keys()):
        changed = countables[path].among(changed_lines[path])
        missing = changed & ~countables[path].among(executed[path])
        patch[path] = (changed & ~missing).bit_count(), changed.bit_count()
        if missing:
            uncovered[path] = numbers_in(missing)
    head = {
        path: base[path]
        if path in base and path not in executed
        else score(countable, executed.get(path, 0))
        for path, countable in countables.items()
    }
    return summed(_counts(base), _counts(head), patch, uncovered)


def summed(
    base: Mapping[str, Count],
    head: Mapping[str, Count],
    patch: Mapping[str, Count],
    uncovered: dict[str, list[int]],
) -> Coverage:
    files = {}
    for path in sorted(head):
        file = FileDelta(*(_percent([each.get(path, (0, 0))]) for each in (base, head, patch)))
        if file.patch_percent is not None or file.base_percent not in (None, file.head_percent):
            files[path] = file
    before, after, changed = (_percent(each.values()) for each in (base, head, patch))
    return Coverage(before, after, changed, uncovered, files)


def _counts(files: Mapping[str, FileCoverage]) -> dict[str, Count]:
    return {path: _count(file) for path, file in files.items()}


def _count(file: FileCoverage) -> Count:
    return file.covered, file.countable.statements.bit_count()


def _percent(parts: Iterable[Count]) -> float | None:
    """Rounded down, so that 100 means all."""
    covered = statements = 0
    for some, whole in parts:
        covered, statements = covered + some, statements + whole
    return covered * 10_000 // statements / 100 if statements else None
