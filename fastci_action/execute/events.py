"""The records in the logs that `injected/_fastci` writes."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct

from fastci_action.evidence.model import Actor, Case, Draw, Leftover, Outcome, PytestCov


class Collected(Struct, tag=True):
    cases: list[Case]
    pytest_cov: PytestCov | None = None
    ranks: int = 1  # that a launcher has started
    has_torch: bool = False


class Stateful(Struct, tag=True):
    """Importing this file of tests changed state that the tests of other files can see."""

    path: str


class Broken(Struct, tag=True):
    """A file or class that pytest could not collect."""

    id: str
    output: str


class Skipped(Struct, tag=True):
    """A whole file skipped itself."""

    id: str


class Started(Struct, tag=True):
    id: str
    at: float  # on the monotonic clock, which all processes share
    ranks: int = 1  # how many pytest processes run it together


class Finished(Struct, tag=True):
    id: str
    outcome: Outcome
    seconds: float
    fixtures: tuple[Actor, ...] = ()
    costly_fixtures: tuple[str, ...] = ()  # that would be set up again if their tests were parted
    delegating: tuple[int, ...] = ()  # the lines of a test function that checks nothing itself
    knobs: dict[str, int] = {}
    is_traced: bool = True  # in all of the project's code
    has_strayed: bool = False  # untraced, into a changed function that it was not expected in
    is_watched: bool = True  # for the state that it leaves
    leftovers: tuple[Leftover, ...] = ()
    watch_seconds: float = 0.0  # that it took to find those
    draws: tuple[Draw, ...] = ()
    inputs: dict[str, int | float | str] | None = None
    peak_gpu_bytes: int = 0
    seed: int = 0
    in_teardown: bool = False  # is where it first failed
    message: str = ""
    output: str = ""


class Failing(Struct, tag=True):
    """What is known of a test before its teardown, which may never end."""

    test: Finished


class Work(Struct, tag=True):
    actor: Actor
    ran: dict[str, list[int]] = {}
    # A function's path and line, its caller's, and the context.
    calls: tuple[tuple[str, int, str, int, int], ...] = ()
    facts: tuple[tuple[str, str, int], ...] = ()


class Served(Struct, tag=True):
    """These child processes were alive while the session worked for the actor."""

    actor: Actor
    children: list[str]


class Stopped(Struct, tag=True):
    """pytest ends early, as FastCI's plugin asked."""


class Ended(Struct, tag=True):
    has_torch: bool
    uses_xdist: bool = False


OfCollection = Collected | Stateful | Broken | Skipped
Record = OfCollection | Started | Finished | Failing | Work | Served | Stopped | Ended
_decoder = msgspec.json.Decoder(Record)


class LogReader:
    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def new_records(self) -> list[Record]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole, newline, _ = file.read().rpartition(b"\n")  # the last may be half written
        self._position += len(whole) + len(newline)
        return [_decoder.decode(_valid(line)) for line in whole.splitlines()]


def _valid(line: bytes) -> bytes:
    """A test's name or output may hold a lone surrogate, which Python's JSON allows."""
    if b"\\ud" not in line:
        return line
    return json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
