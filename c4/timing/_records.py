"""Timings, and the faults found in them. No time is compared with one from another rank's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from c4._records import Diagnosis, Operation


class Timed(NamedTuple):
    """One rank's part in a collective, in seconds on that rank's clock."""

    rank: int
    step: int
    operation: Operation
    entered: float
    finished: float | None


class Work(NamedTuple):
    """Time that a rank spent outside communication. Those of one step add up."""

    rank: int
    step: int
    seconds: float


class Transfer(NamedTuple):
    """One message. Only those of one size and medium are compared."""

    sender: int
    receiver: int
    size: int
    seconds: float  # from when both ends were ready; infinite if it never arrived
    medium: str = ""  # such as "nvlink" or "network": a slow NIC does not slow the other
    links: tuple[str, ...] = ()  # those between switches, if known; not the ends' own cables


Probe = Callable[[int, int, int], Transfer]  # sends a test message: sender, receiver, size


class Suspect(NamedTuple):
    """A "nic" is slow or dead in both directions. A "link" has a name, or else its two ends."""

    part: Literal["gpu", "stage", "sender", "receiver", "nic", "link"]
    ranks: tuple[int, ...] = ()
    link: str = ""


@dataclass(frozen=True)
class Fault:
    syndrome: Literal[
        "non-communication hang",
        "communication hang",
        "non-communication slow",
        "communication slow",
    ]
    suspects: tuple[Suspect, ...]  # one if located; none if it is a deadlock, or nothing is known
    slowdown: float  # infinite for a hang
    diagnosis: Diagnosis
