"""Reads a folder, sets aside what cannot be read, and diagnoses the rest."""

import csv
import gc
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

import msgspec

from c4._records import Diagnosis
from c4._stalls import some
from c4.dumps._dump import Dump, reduce
from c4.dumps._recorder import Unreadable, from_json, from_pickle
from c4.dumps._rules import diagnose_dumps
from c4.dumps._traces import Trace, diagnose_trace, from_csv, from_parquet, jobs_of

_LARGEST_FILE = 256 << 20
_MOST_RANKS = 1 << 20
_MOST_NAMED = 5


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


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
        read = _read_all(folder, str((root or Path()).resolve()), findings.skipped)
        dumps = _by_rank({n: r for n, r in read.items() if isinstance(r, Dump)}, findings.skipped)
        traces = {name: each for name, each in read.items() if isinstance(each, Trace)}
        if dumps:
            _add_dumps(findings, dumps, _lost_ranks(list(read), findings.skipped))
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


def _read_all(folder: Path, root: str, skipped: list[Skipped]) -> dict[str, Dump | Trace]:
    if not folder.exists():
        raise Unreadable(f"there is no folder {folder}")
    base, paths = (folder, folder.rglob("*")) if folder.is_dir() else (folder.parent, [folder])
    read = {}
    for path in sorted(path for path in paths if path.is_file()):  # a pipe would block
        name = bytes(path.relative_to(base)).decode(errors="replace")
        try:
            read[name] = _read(path, root)
        except (Unreadable, OSError) as error:
            skipped.append(Skipped(name, str(error)))
        except (msgspec.MsgspecError, UnicodeError, RecursionError, csv.Error) as error:
            skipped.append(Skipped(name, f"damaged, or neither a dump nor a trace ({error})"))
    return read


def _read(path: Path, root: str) -> Dump | Trace:
    """The content decides, since torch's own files have no suffix."""
    if path.stat().st_size > _LARGEST_FILE:
        raise Unreadable(f"larger than the limit of {_LARGEST_FILE >> 20} MiB")
    content = path.read_bytes()
    if content.startswith(b"\x80"):
        return reduce(from_pickle(content), root)
    if content.startswith(b"PAR1"):
        return from_parquet(content)
    text = content.decode("utf-8-sig")
    if not text or text.isspace():
        raise Unreadable("empty")
    return reduce(from_json(text), root) if re.match(r"\s*{", text) else from_csv(text)


def _rank_of(name: str) -> int | None:
    """Only its name says whose a dump is: the number after "rank", or else the last one."""
    file = PurePath(name).name
    numbers = re.findall(r"(?i)rank[-_ ]?(\d+)", file) or re.findall(r"\d+", file)
    numbers = numbers or re.findall(r"\d+", name)  # a folder for each rank
    return int(numbers[-1]) if numbers and int(numbers[-1]) < _MOST_RANKS else None


def _by_rank(dumps: dict[str, Dump], skipped: list[Skipped]) -> dict[int, Dump]:
    """Of two dumps of one rank, the later counts, and then a pickle, which has stack frames."""
    names: dict[int, str] = {}
    for name in sorted(dumps, key=lambda name: (-dumps[name].latest_ns, name.endswith(".json"))):
        if (rank := _rank_of(name)) is None:
            skipped.append(Skipped(name, "its name gives no rank, as rank_3.json would"))
        elif PurePath(other := names.setdefault(rank, name)).parent != PurePath(name).parent:
            raise Unreadable(f"{name} and {other} are both of rank {rank}; name one job's folder")
        elif other != name:
            skipped.append(Skipped(name, f"another dump of rank {rank}, beside {other}"))
    return {rank: dumps[name] for rank, name in names.items()}


def _lost_ranks(read: Sequence[str], skipped: list[Skipped]) -> set[int]:
    """The ranks of the skipped files that are named like the others."""
    digits = re.compile(r"\d+")
    patterns = {digits.sub("0", name) for name in read}
    lost = [each.file for each in skipped if digits.sub("0", each.file) in patterns]
    return {rank for rank in map(_rank_of, lost) if rank is not None}


def _add_dumps(findings: Findings, dumps: dict[int, Dump], lost: set[int]) -> None:
    if not any(dump.recorded for dump in dumps.values()):
        raise Unreadable("the dumps hold no operation; run with TORCH_FR_BUFFER_SIZE above 0")
    groups = {name: ranks for dump in dumps.values() for name, ranks in dump.members.items()}
    highest = max(*dumps, *lost, *(max(ranks, default=0) for ranks in groups.values()), 0)
    if highest >= _MOST_RANKS:
        raise Unreadable(f"the dumps name rank {highest}, and the limit is {_MOST_RANKS:,} ranks")
    world = tuple(range(highest + 1))
    found, notes = diagnose_dumps(dumps, world)
    findings.missing_ranks = [rank for rank in world if rank not in dumps]
    caveat = ""
    if findings.missing_ranks:
        caveat = (
            f"This rests on {len(dumps):,} of {len(world):,} ranks: "
            f"{some(findings.missing_ranks)} left no readable dump."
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
