"""What happened on the cluster.

`session` is the value of FASTCI_SESSION in the process concerned, and `at` its `time.monotonic()`.
"""

from dataclasses import dataclass

from c4 import Diagnosis


@dataclass(frozen=True)
class Collective:
    """A completed collective, or a send with its receive."""

    session: str
    at: float
    operation: str
    ranks: tuple[int, ...]
    bytes: int  # the whole buffer, as nccl-tests counts it
    simulated_s: float


@dataclass(frozen=True)
class Fault:
    session: str
    at: float
    diagnosis: Diagnosis
    injected: bool = False  # it follows from a fault that was asked for
    survivable: bool = False  # gloo raises an error of its own for it, which the job may expect


@dataclass(frozen=True)
class DeviceUse:
    """A process used a GPU for the first time since it started or was rearmed."""

    session: str
    at: float
    device: int  # the cluster's index, whatever CUDA_VISIBLE_DEVICES calls it


Event = Collective | Fault | DeviceUse
