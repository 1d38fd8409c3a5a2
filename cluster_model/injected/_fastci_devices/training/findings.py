"""Tells the hub of a fault that leaves a job running."""

from __future__ import annotations

import os

from _fastci_devices.build import native
from _fastci_devices.distributed import lifecycle
from _fastci_devices.hub import connection, frames, launchers

_MOST = 50
_KERNELS_TO_LOCATE = 20_000

_lines: list[str | None] = [None]  # by the `Site` of csrc/shadow.h
_sites: dict[str | None, int] = {}
_told: set[tuple[object, ...]] = set()


def install() -> None:
    native.serve("site() -> int", _site)
    native.serve(
        "race(str operation, bool on_host, bool writes, bool other_writes, bool is_collective, "
        "bool is_of_freed, int other_site) -> ()",
        _race,
    )
    native.serve("uninitialised(int site) -> ()", lambda site: uninitialised(site, "the host"))


def line_of(site: int) -> str | None:
    return _lines[site]


def at(line: str | None) -> str:
    return f" at {line}" if line else ""


def rank() -> int:
    """Not by asking torch, which a test may have mocked."""
    if joined := lifecycle.default_world():
        return joined.rank
    worker, named = launchers.worker(), os.environ.get("RANK", "")
    return int(named) if named.isdecimal() else worker[1] if worker else 0


def report(kind: str, location: str | None, deed: str, **more: object) -> None:
    """`deed` completes "Rank 1 ..." and "Ranks 0 and 1 ...". A later one for a line replaces it."""
    key = native.library.fastci_test(), kind, location, deed, more.get("needs_base")
    if key not in _told and len(_told) < _MOST:
        _told.add(key)
        fields = {"rank": rank(), "test": key[0], "stack": frames.stack(), **more}
        connection.tell_once("find", kind=kind, location=location, deed=deed, **fields)


def forget() -> None:
    _told.clear()
    native.library.fastci_want_sites(0)


def uninitialised(site: int, result: str) -> None:
    here = frames.here()
    location = line_of(site) or here
    report(
        "uninitialised",
        location,
        f"computed{at(location)} with memory that nothing had written, and the outcome reached "
        f"{result}{at(here) * (here != location)}. Such memory comes from empty(), to_empty() or "
        "a resized storage.",
    )


def _site() -> int:
    line = frames.here()
    if line not in _sites:
        _sites[line] = len(_lines)
        _lines.append(line)
    return _sites[line]


def _race(
    operation: str,
    on_host: bool,
    writes: bool,
    other_writes: bool,
    is_collective: bool,
    is_of_freed: bool,
    other_site: int,
) -> None:
    if not _told:
        native.library.fastci_want_sites(_KERNELS_TO_LOCATE)
    here, there = frames.here(), at(line_of(other_site))
    name = operation.removeprefix("aten::").replace("resolve_neg", "tolist or numpy")
    name = name.replace("_local_scalar_dense", "item")
    ours, theirs = "wrote" if writes else "read", "writing" if other_writes else "reading"
    other = "a collective" if is_collective else "another stream"
    if is_of_freed:
        deed = (
            f"got memory for {name}{at(here)} from a freed tensor that {other} may still have been "
            f"using{there}. Call record_stream on that tensor, or wait for the other stream before "
            "it is freed."
        )
    elif on_host:
        deed = (
            f"{ours} pinned memory on the host in {name}{at(here)}, while a non_blocking copy"
            f"{there} may still have been {theirs} it. Synchronise with the copy's stream first."
        )
    else:
        deed = (
            f"{ours} a tensor in {name}{at(here)}, while {other} may still have been {theirs} it"
            f"{there}. Neither stream waits for the other."
        )
    report("race", here, deed, is_whole=bool(there))
