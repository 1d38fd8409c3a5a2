"""What processes tell the hub. `_fastci_devices.link` is the other end.

A message is one frame of JSON, followed by as many frames of raw bytes as its `blobs` says.
"""

from typing import Literal

import msgspec

from c4 import Failure, Group


class _Message(msgspec.Struct, tag_field="verb", tag=str.lower, kw_only=True):
    session: str
    at: float
    blobs: int = 0


class Use(_Message):
    device: int


class Exit(_Message):
    """A launcher's worker has ended, so no world that lacks it will see it join."""

    launch: str
    index: int
    failure: Failure | None


class Death(_Message):
    """A launcher found one of its workers dead."""

    pid: int
    failure: Failure


class Join(_Message):
    world: str
    rank: int
    size: int
    pid: int
    launch: str | None  # set if this is the launcher's worker with the index `rank`
    reusable: bool  # whether a later, unrelated world may have the same name


class Create(_Message):
    group: Group


class Issue(_Message):
    work: int
    name: str
    group: str
    members: tuple[int, ...]
    arguments: str
    location: str | None
    caller: str | None
    unwinding: Failure | None
    device: int | None = None
    root: int | None = None
    bytes: int = 0
    parcels: dict[int, int] = {}  # receiving rank -> index of its blob
    sent: tuple[int, ...] = ()
    expected: tuple[int, ...] = ()


class Wait(_Message):
    """Asks for the result of a work.

    "rank": the whole rank is blocked. "thread": another of its threads may yet communicate.
    "poll": answer at once.
    """

    work: int
    blocks: Literal["rank", "thread", "poll"]
    stack: tuple[str, ...]


class Touch(_Message):
    """A kernel used a buffer of a work that was not waited for."""

    work: int
    location: str | None
    stack: tuple[str, ...]


class Pause(_Message):
    """Where each rank is a pytest: this one has finished a test, and waits for the others to."""

    failure: Failure | None


class Leave(_Message):
    failure: Failure | None
    work: int  # answered once no rank of the world is running


Message = Use | Exit | Death | Join | Create | Issue | Wait | Touch | Pause | Leave


class Reply(msgspec.Struct):
    work: int
    done: bool = True
    error: str | None = None
    sources: tuple[int, ...] = ()  # the rank that each of the following blobs comes from
