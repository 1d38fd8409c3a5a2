"""A shard's part of a recording, and how parts become the evidence that one machine would have.

What a rerun supersedes can be told only from all shards. So a part keeps what its tests showed
apart from the earlier evidence, which it brings forward to the commit, and merging needs no
checkout.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fastci_action.change import ChangeAnalysis
from fastci_action.errors import UserError
from fastci_action.evidence import sealing
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import WRITTEN, Evidence, History, Recording, Suite
from fastci_action.evidence.store import Store
from fastci_action.evidence.update import add_earlier
from fastci_action.report import coverage_delta
from fastci_action.report.coverage_floor import shortfall
from fastci_action.report.model import Floor
from fastci_action.select import Impact
from fastci_action.shards.model import FORMAT, Share, Split, gaps_in
from fastci_action.support.versioned_json import read_stored

MANIFEST = "part.json"


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    suite: Suite
    number: int
    split: Split
    tests: tuple[str, ...]  # all that it collected
    runs: dict[str, History]
    errors: tuple[str, ...]
    floor: Floor | None = None  # if its tests all passed


class Part(ExitStack):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__()
        self.folder, self.manifest = folder, manifest
        self.share = Share(manifest.number, manifest.split)
        self.earlier = self.enter_context(closing(Store(folder / "earlier", manifest.suite)))
        self.fresh = self.enter_context(closing(Store(folder / "fresh", manifest.suite)))

    def seal(self) -> None:
        """Last, so that half a part is none."""
        manifest = replace(self.manifest, suite=sealing.as_stored(self.manifest.suite))
        (self.folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))

    def evidence(self, store: Store) -> Evidence:
        if evidence := store.evidence():
            return evidence
        raise UserError(f"{self.folder} is not a whole part: {store.file} has no evidence")


@dataclass(frozen=True)
class Merged:
    tests: Mapping[str, Recording]
    ran: Sequence[str]
    errors: Sequence[str]


def read_part(folder: Path) -> Part:
    writer = "fastci record --part"
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not what `{writer}` writes: it has no {MANIFEST}")
    return Part(folder, read_stored(folder / MANIFEST, Manifest, FORMAT, writer))


def merge_parts(folders: Sequence[Path], store: Path) -> Merged:
    """The tests of a missing shard are left for the next recording."""
    with ExitStack() as stack:
        parts = [stack.enter_context(read_part(folder)) for folder in folders]
        parts.sort(key=lambda part: part.share.number)
        first = parts[0]
        if any(part.manifest.suite != first.manifest.suite for part in parts):
            raise UserError("the parts are of different suites. Merge each suite apart.")
        errors = gaps_in([part.share.shard for part in parts])
        errors += dict.fromkeys(error for part in parts for error in part.manifest.errors)
        errors = errors or shortfall(*(part.manifest.floor for part in parts))
        fresh = [part.evidence(part.fresh) for part in parts]
        evidence = _joined(first.evidence(first.earlier), fresh, _collected(parts))
        runs = {test: run for part in parts for test, run in part.manifest.runs.items()}

        target = stack.enter_context(closing(Store(store, first.manifest.suite)))
        target.check()
        if target.problem:
            target.set_aside()
        target.take_from(first.earlier)
        target.save(evidence, {}, {}, "")
        target.add_history(runs)
    return Merged(evidence.tests, [test for test in runs if test in evidence.tests], errors)


def _collected(parts: Sequence[Part]) -> list[str]:
    """Where shards disagree, as on an id that differs in every run, the test's own decides."""
    seen = {part.share.number: set(part.manifest.tests) for part in parts}
    tests = {test: part.share.split for part in parts for test in part.manifest.tests}
    return [test for test, split in tests.items() if test in seen.get(split.shard_of(test), tests)]


def _agreed(hashes: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The first shard's. What another had otherwise counts as changed next time."""
    agreed = {name: value for each in reversed(hashes) for name, value in each.items()}
    for name, first in agreed.items():
        values = [each[name] for each in hashes if name in each]
        if WRITTEN in values:
            agreed[name] = WRITTEN
        elif any(sealing.compare(first, value) == "changed" for value in values):
            agreed[name] = "disputed"
    return agreed


def _joined(earlier: Evidence, fresh: Sequence[Evidence], collected: Sequence[str]) -> Evidence:
    snapshots = [each.snapshot for each in fresh]
    if len(commits := sorted({each.commit for each in snapshots})) > 1:
        raise UserError(
            f"the parts are of different commits: {commits[0]:.12} and {commits[1]:.12}"
        )
    sources = [{p: h for p, h in each.files.items() if p.endswith(".py")} for each in snapshots]
    if any(each.keys() != sources[0].keys() for each in sources) or (
        "disputed" in _agreed(sources).values()
    ):
        raise UserError("the parts are of different versions of the project's Python files")

    footprints = Footprints()
    for evidence in fresh:
        footprints.resident |= evidence.snapshot.resident
        for path, uses in evidence.uses.items():
            footprints.calls[path].update(evidence.calls[path])
            for use in uses:
                footprints.add_use(path, use)
    ran = {test: each for evidence in fresh for test, each in evidence.tests.items()}
    known = {**earlier.tests, **ran}
    tests = {test: known[test] for test in collected if test in known}
    cases = [recording.case for recording in tests.values()]
    add_earlier(
        footprints, earlier, {}, ChangeAnalysis(Impact(), earlier).superseded_by(ran, cases)
    )
    joined, calls = footprints.edges_within(sources[0])

    calibrations = {test: each for test, each in earlier.calibrations.items() if test not in ran}
    calibrations.update(each for evidence in fresh for each in evidence.calibrations.items())
    snapshot = replace(
        earlier.snapshot,
        is_partial=len(tests) < len(collected) or any(each.is_partial for each in snapshots),
        # One that only some shards had counts as new next time, which selects its tests.
        packages={
            name: modules
            for name, modules in earlier.snapshot.packages.items()
            if all(name in each.packages for each in snapshots)
        },
        variables=_agreed([each.variables for each in (earlier.snapshot, *snapshots)]),
        files={
            path: digest
            for path, digest in _agreed([each.files for each in snapshots]).items()
            if path in snapshots[0].files
        },
        inputs=earlier.snapshot.inputs
        if earlier.snapshot.is_of_format_1
        else _agreed([each.inputs or {} for each in (earlier.snapshot, *snapshots)]),
        scanned=tuple(sorted({p for each in (earlier.snapshot, *snapshots) for p in each.scanned})),
        resident=frozenset(footprints.resident),
        coverage={
            path: coverage_delta.score(
                file.statements, coverage_delta.lines_run(joined.get(path, ()))
            )
            for path, file in earlier.snapshot.coverage.items()
        },
        startup_seconds=max(each.startup_seconds for each in snapshots),
        uses_xdist=any(each.uses_xdist for each in snapshots),
        startup_writes=any(each.startup_writes for each in snapshots),
    )
    kept = {test: each for test, each in calibrations.items() if test in tests}
    return Evidence(snapshot, tests, kept, joined, {p: each for p, each in calls.items() if each})
