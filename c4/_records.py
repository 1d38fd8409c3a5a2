"""What is known about a job, and what is concluded from it. A location reads "lib/sync.py:14"."""

from dataclasses import dataclass
from typing import Literal

State = Literal["running", "waiting", "finished", "crashed", "stopped"]
Channel = tuple[str, tuple[int, ...], bool]
Stack = tuple[str, ...]  # the outermost frame first, each as in "lib/sync.py:14 in average"


@dataclass(frozen=True)
class Cohort:
    """Ranks that were doing the same thing."""

    ranks: tuple[int, ...]
    doing: str  # as in "waiting in all_reduce at lib/sync.py:14", or "finished"
    stack: Stack = ()
    waits_for: tuple[int, ...] = ()  # ranks: the edges of the wait graph
    state: State = "running"


@dataclass(frozen=True)
class Diagnosis:
    kind: Literal[
        "hang", "mismatch", "deadlock", "race", "crash", "slow",
        "uninitialised", "drift", "lost-update", "out-of-bounds",
    ]  # fmt: skip
    ranks: tuple[int, ...]  # the culprits, not their victims
    location: str | None
    message: str
    cohorts: tuple[Cohort, ...] = ()  # the culprits' first


@dataclass(frozen=True)
class Failure:
    """An exception, or another reason why a rank ended early."""

    description: str  # completes "Rank 1 ...", as in "raised ValueError: bad batch"
    location: str | None = None
    stack: Stack = ()
    is_injected: bool = False  # so it is reported even if it strands nobody


@dataclass(frozen=True)
class Group:
    """A process group, as one rank created it. Ranks know it as the same group by its name."""

    name: str
    members: tuple[int, ...]
    location: str | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    """One rank's part in a collective, a send or a receive."""

    name: str
    group: str
    members: tuple[int, ...]  # the sender and the receiver, for "send" and "recv"
    sequence: int  # how many operations this rank issued on the channel before this one
    arguments: str = ""  # what all members must give alike, as in "8 x float32, SUM"
    location: str | None = None
    # Elements to and from each member, where members may rightly differ (all_to_all).
    sent: tuple[int, ...] = ()
    expected: tuple[int, ...] = ()
    unwinding: Failure | None = None  # set if issued from an `except` or `finally` block
    caller: str | None = None  # the project's line that led to `location`, often a shared helper
    backend: Literal["nccl", "gloo", "store"] = "nccl"  # any member may end a wait on a store
    needs: tuple[int, ...] | None = None  # the members that it cannot end without, if not all
    stack: Stack = ()  # where it was issued
    connects: bool = False  # it stands for the meeting of a group's ranks before the named call
    is_batched: bool = False
    bytes: int = 0  # 0 if unknown

    @property
    def group_name(self) -> str:
        """After a slash, `group` tells apart the communicators of one process group."""
        return self.group.partition("/")[0]

    @property
    def is_between_pair(self) -> bool:
        """Whether it uses a communicator that its two ranks have to themselves."""
        return "pair" in self.group.split("/")[1:]

    @property
    def is_transfer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def channel(self) -> Channel:
        """Operations match by their order on a channel, never by their source line."""
        return self.group, self.members, self.is_transfer


@dataclass(frozen=True)
class Rank:
    """One rank's record.

    "crashed" is an end of the rank's own making. "stopped" is one from outside, as when a launcher
    ends the other ranks after a failure.
    """

    state: State
    operations: tuple[Operation, ...] = ()  # in the order issued
    awaited: Operation | None = None  # where it waits, or waited when it was stopped
    groups: tuple[Group, ...] = ()
    failure: Failure | None = None
    stack: Stack = ()  # where it waits or runs
    location: str | None = None  # where it runs
    queued: int = 0  # how many more operations it has issued, which their streams have not reached


@dataclass(frozen=True)
class Race:
    """A rank touched a buffer of an operation that it had not yet waited for."""

    rank: int
    operation: Operation
    location: str | None
    stack: Stack = ()
