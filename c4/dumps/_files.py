"""Reads a folder's files, tells whose they are, and sets aside those that cannot be read."""

import csv
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

import msgspec

from c4.dumps._dump import Dump, reduce
from c4.dumps._recorder import Unreadable, from_json, from_pickle
from c4.dumps._traces import Trace, from_csv, from_parquet

MOST_RANKS = 1 << 20
_LARGEST_FILE = 256 << 20
_FILES_A_TASK = 250


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


def read_all(folder: Path, root: str, skipped: list[Skipped]) -> dict[str, Dump | Trace]:
    if not folder.exists():
        raise Unreadable(f"there is no folder {folder}")
    base, found = (folder, folder.rglob("*")) if folder.is_dir() else (folder.parent, [folder])
    paths = sorted(filter(Path.is_file, found), key=str)  # not pipes, which would block
    read = {}
    for path, content in zip(paths, _read_each(paths, root), strict=True):
        name = bytes(path.relative_to(base)).decode(errors="replace")
        if isinstance(content, str):
            skipped.append(Skipped(name, content))
        else:
            read[name] = content
    return read


def _read_each(paths: list[Path], root: str) -> Iterable[Dump | Trace | str]:
    read = partial(_read_or_explain, root=root)
    workers = min(os.cpu_count() or 1, len(paths) // _FILES_A_TASK)
    if workers < 2 or sys.platform != "linux":  # elsewhere a fork is unsafe, or missing
        return map(read, paths)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(read, paths, chunksize=_FILES_A_TASK))


def _read_or_explain(path: Path, root: str) -> Dump | Trace | str:
    try:
        return _read(path, root)
    except (Unreadable, OSError) as error:
        return str(error)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, csv.Error) as error:
        return f"damaged, or neither a dump nor a trace ({error})"


def _read(path: Path, root: str) -> Dump | Trace:
    """The content decides, since torch's own files have no suffix."""
    status = path.stat()
    if status.st_size > _LARGEST_FILE:
        raise Unreadable(f"larger than the limit of {_LARGEST_FILE >> 20} MiB")
    content = path.read_bytes()
    if content.startswith(b"\x80"):
        return reduce(from_pickle(content), root, status.st_mtime_ns)
    if content.startswith(b"PAR1"):
        return from_parquet(content)
    text = content.decode("utf-8-sig")
    if not text or text.isspace():
        raise Unreadable("empty")
    if re.match(r"\s*{", text):
        return reduce(from_json(text), root, status.st_mtime_ns)
    return from_csv(text)


def _rank_of(name: str) -> int | None:
    """Only its name says whose a dump is: the number after "rank", or else the last one."""
    file = PurePath(name).name
    numbers = re.findall(r"(?i)rank[-_ ]?(\d+)", file) or re.findall(r"\d+", file)
    numbers = numbers or re.findall(r"\d+", name)  # a folder for each rank
    return int(numbers[-1]) if numbers and int(numbers[-1]) < MOST_RANKS else None


def by_rank(dumps: dict[str, Dump], skipped: list[Skipped]) -> dict[int, Dump]:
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


def lost_ranks(read: Sequence[str], skipped: list[Skipped]) -> set[int]:
    """The ranks of the skipped files that are named like the others."""
    digits = re.compile(r"\d+")
    patterns = {digits.sub("0", name) for name in read}
    lost = [each.file for each in skipped if digits.sub("0", each.file) in patterns]
    return {rank for rank in map(_rank_of, lost) if rank is not None}
