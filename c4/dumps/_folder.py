"""From a folder to its diagnoses, each of which says if it rests on a part of the job."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from c4 import _wording as say
from c4._records import Diagnosis
from c4.dumps._dump import Dump
from c4.dumps._files import MOST_RANKS, Skipped, by_rank, lost_ranks, read_all
from c4.dumps._recorder import Unreadable
from c4.dumps._rules import diagnose_dumps
from c4.dumps._traces import Trace, diagnose_trace, jobs_of

_MOST_NAMED = 5


@dataclass
class Findings:
    diagnoses: list[Diagnosis] = field(default_factory=list)  # root causes first
    ranks_read: int = 0
    missing_ranks: list[int] = field(default_factory=list)  # known to exist, but with no dump
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diagnose_folder(folder: Path, root: Path | None = None) -> Findings:
    """Diagnoses the dumps and traces under `folder`, or in one file.

    Locations under `root`, by default the working directory, are given relative to it. Raises
    `Unreadable` if there is nothing to go on.
    """
    findings = Findings()
    with _uncollected():
        read = read_all(folder, str((root or Path()).resolve()), findings.skipped)
        dumps = by_rank({n: r for n, r in read.items() if isinstance(r, Dump)}, findings.skipped)
        traces = {name: each for name, each in read.items() if isinstance(each, Trace)}
        if dumps:
            _add_dumps(findings, dumps, lost_ranks(list(read), findings.skipped))
        _add_traces(findings, traces)
    if not findings.ranks_read:
        reasons = [f"\n  {each.file}: {each.reason}" for each in findings.skipped[:_MOST_NAMED]]
        raise Unreadable(f"{folder} holds no dump or trace that can be read{''.join(reasons)}")
    return findings


@contextmanager
def _uncollected() -> Iterator[None]:
    """Dumps are millions of small objects, which the collector would scan again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _add_dumps(findings: Findings, dumps: dict[int, Dump], lost: set[int]) -> None:
    if not any(dump.recorded for dump in dumps.values()):
        raise Unreadable("the dumps hold no operation; run with TORCH_FR_BUFFER_SIZE above 0")
    groups = {name: ranks for dump in dumps.values() for name, ranks in dump.members.items()}
    highest = max(*dumps, *lost, *(max(ranks, default=0) for ranks in groups.values()), 0)
    if highest >= MOST_RANKS:
        raise Unreadable(f"the dumps name rank {highest}, and the limit is {MOST_RANKS:,} ranks")
    world = tuple(range(highest + 1))
    found, notes = diagnose_dumps(dumps, world)
    findings.missing_ranks = [rank for rank in world if rank not in dumps]
    caveat = ""
    if findings.missing_ranks:
        caveat = (
            f"This rests on {len(dumps):,} of {len(world):,} ranks: "
            f"{say.ranks(findings.missing_ranks)} left no readable dump."
        )
    _add(findings, len(dumps), found, notes, "", caveat)


def _add_traces(findings: Findings, traces: dict[str, Trace]) -> None:
    suffixes = {PurePath(name).suffix for name in traces}
    lost = any(PurePath(each.file).suffix in suffixes for each in findings.skipped)
    for name, trace in jobs_of(traces).items():
        try:
            found, notes = diagnose_trace(trace)
        except Unreadable as error:
            findings.skipped += [Skipped(each, str(error)) for each in ([name] if name else traces)]
            continue
        caveat = f"This rests on the {len(trace.stages):,} ranks that could be read." * lost
        _add(findings, len(trace.stages), found, notes, name and f"{name}: ", caveat)


def _add(
    findings: Findings,
    ranks: int,
    found: Sequence[Diagnosis],
    notes: list[str],
    title: str,
    caveat: str,
) -> None:
    findings.ranks_read += ranks
    findings.diagnoses += [
        replace(d, message=f"{title}{d.message} {caveat}".strip()) for d in found
    ]
    findings.notes += [title + note for note in [caveat * (not found), *notes] if note]
