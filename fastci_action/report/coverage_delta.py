"""Coverage of the head, from the tests that ran and the evidence of those that did not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

from msgspec.structs import replace

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import FORMER, Actor, Evidence, FileCoverage, How, Use
from fastci_action.report.model import Coverage, FileDelta, FileLines
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines, numbers_in, packed, unpacked
from fastci_action.source.statements import Statements

Count = tuple[int, int]  # the statements that ran, and all


def lines_run(uses: Iterable[Use], besides: Collection[Actor] = (), how: How = "ran") -> Lines:
    lines = 0
    for use in uses:
        if use.how == how and use.actor != FORMER and use.actor not in besides:
            lines |= use.lines
    return lines


def lines_at_head(
    evidence: Evidence | None,
    diffs: Mapping[str, Diff],
    paths: Iterable[str],
    footprints: Footprints,
    superseded: Collection[Actor],
    how: How = "ran",
) -> dict[str, Lines]:
    """For `paths`, and for every other file whose coverage may have moved."""
    lines: dict[str, Lines] = defaultdict(int, dict.fromkeys(paths, 0))
    for footprint in footprints.of.values():
        for (path, kind), ran in footprint.lines.items():
            if kind == how:
                lines[path] |= ran
    if evidence:
        for path in {*lines, *diffs, *evidence.files_used_by(superseded)}:
            carried = lines_run(evidence.uses[path], superseded, how)
            lines[path] |= diffs[path].carry(carried) if path in diffs else carried
    return lines


def score(statements: Statements, executed: Lines) -> FileCoverage:
    return FileCoverage(statements, statements.among(executed).bit_count())


def percent_of(files: Iterable[FileCoverage]) -> float | None:
    return _percent(map(_count, files))


def coverage_delta(
    base: Mapping[str, FileCoverage],
    counted: Mapping[str, Statements],
    executed: Mapping[str, Lines],
    changed_lines: Mapping[str, Lines],
) -> Coverage:
    head, lines = {}, {}
    for path, statements in counted.items():
        if path in base and path not in executed:
            head[path], lines[path] = _count(base[path]), FileLines(statements.packed_lines)
            continue
        ran, changed = (statements.among(each.get(path, 0)) for each in (executed, changed_lines))
        head[path] = ran.bit_count(), statements.lines.bit_count()
        lines[path] = FileLines(statements.packed_lines, packed(changed), packed(ran))
    return _summed({path: _count(file) for path, file in base.items()}, head, lines)


def with_base_lines(coverage: Coverage, evidence: Evidence) -> Coverage:
    lines = dict(coverage.lines or {})
    for path, file in evidence.snapshot.coverage.items():
        ran = file.statements.among(lines_run(evidence.uses[path])) if file.covered else 0
        lines[path] = replace(
            lines.get(path, FileLines(ran=b"")),
            base_statements=file.statements.packed_lines,
            base_ran=packed(ran),
        )
    return replace(coverage, lines=lines)


def merged_coverage(suites: Sequence[Coverage]) -> Coverage:
    """A statement is covered if any suite ran it. The base is known if all suites know it."""
    by_path = defaultdict(list)
    for suite in suites:
        for path, file in (suite.lines or {}).items():
            by_path[path].append(file)
    lines = {path: _merged_file(files) for path, files in by_path.items()}
    base = {path: _bits(file.base_ran, file.base_statements) for path, file in lines.items()}
    head = {path: _bits(file.ran or b"", file.statements) for path, file in lines.items()}
    has_base = all(suite.base_percent is not None for suite in suites)
    return _summed(base if has_base else {}, head, lines)


def _merged_file(files: Sequence[FileLines]) -> FileLines:
    def union(sets: Iterable[bytes]) -> bytes:
        return packed(reduce(or_, map(unpacked, sets), 0))

    # Suites that were recorded at different commits may number the base's lines differently.
    base = max((file.base_statements for file in files), key=len)
    return FileLines(
        union(file.statements for file in files),
        union(file.changed for file in files),
        union(file.base_ran if file.ran is None else file.ran for file in files),
        base,
        union(file.base_ran for file in files if file.base_statements == base),
    )


def _summed(
    base: Mapping[str, Count], head: Mapping[str, Count], lines: dict[str, FileLines]
) -> Coverage:
    patch, uncovered, files = {}, {}, {}
    for path in sorted(lines):
        changed, ran = unpacked(lines[path].changed), unpacked(lines[path].ran or b"")
        patch[path] = (changed & ran).bit_count(), changed.bit_count()
        if changed & ~ran:
            uncovered[path] = numbers_in(changed & ~ran)
        if changed or (path in base and head[path][1] and base[path] != head[path]):
            counts = base.get(path, (0, 0)), head[path], patch[path]
            files[path] = FileDelta(*(_percent([each]) for each in counts))
    before, after, in_patch = (_percent(each.values()) for each in (base, head, patch))
    return Coverage(before, after, in_patch, uncovered, files, lines)


def _bits(ran: bytes, statements: bytes) -> Count:
    return unpacked(ran).bit_count(), unpacked(statements).bit_count()


def _count(file: FileCoverage) -> Count:
    return file.covered, file.statements.lines.bit_count()


def _percent(parts: Iterable[Count]) -> float | None:
    """Rounded down, so that 100 means all."""
    covered = statements = 0
    for some, whole in parts:
        covered, statements = covered + some, statements + whole
    return covered * 10_000 // statements / 100 if statements else None
