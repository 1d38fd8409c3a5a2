"""Joins what each rank's training checks have found, and leaves out what the project accepts."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from c4 import Cohort, Diagnosis, name_ranks
from cluster_model._events import Finding
from cluster_model._protocol import Accept, Find

_COMMENT = re.compile(r"#\s*fastci:\s*accept\b([a-z, -]*)", re.IGNORECASE)


def source_line(root: Path, location: str | None) -> str:
    path, _, line = (location or "").partition(" in ")[0].rpartition(":")
    if not line.isdecimal():
        return ""
    linecache.checkcache(file := str(root / path))
    return linecache.getline(file, int(line)).strip()


def is_accepted_at(root: Path, location: str | None, kind: str) -> bool:
    """By a comment on that line, as in `# fastci: accept race`."""
    comment = _COMMENT.search(source_line(root, location))
    return bool(comment and kind in re.split("[, ]+", comment[1].lower()))


def joined(finds: Sequence[Find], accepts: Sequence[Accept], root: Path) -> Iterator[Finding]:
    by_line: dict[object, list[Find]] = defaultdict(list)
    for find in finds:
        if not any(_covers(each, find) for each in accepts):
            by_line[find.session, find.test, find.kind, find.location].append(find)
    for alike in by_line.values():
        first = alike[0]
        told = max(alike, key=lambda each: (each.is_whole, -each.rank))
        if any(is_accepted_at(root, line, told.kind) for line in (told.location, *told.stack)):
            continue
        ranks = tuple(sorted({each.rank for each in alike}))
        cohort = Cohort(ranks, "went on", told.stack)
        message = f"{name_ranks(ranks).capitalize()} {told.deed}"
        diagnosis = Diagnosis(told.kind, ranks, told.location, message, (cohort,))
        yield Finding(first.session, first.at, diagnosis, told.needs_base, told.extent)


def _covers(accept: Accept, find: Find) -> bool:
    is_meanwhile = accept.session == find.session and accept.since <= find.at <= accept.at
    return is_meanwhile and not {"*", find.kind}.isdisjoint(accept.kinds)
