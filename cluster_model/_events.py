"""What happened on the cluster.

`session` is the value of FASTCI_SESSION in the process concerned, and `at` its `time.monotonic()`.
"""

from dataclasses import dataclass

from c4 import Diagnosis
from cluster_model._protocol import Accept, Sample

EVERY_STEP_UP_TO = 12  # has a `Sample`; of later steps, only some do


@dataclass(frozen=True)
class Collective:
    """A completed collective, or a send with its receive."""

    session: str
    at: float
    operation: str
    ranks: tuple[int, ...]
    bytes: int  # the whole buffer, as nccl-tests counts it
    simulated_s: float
    location: str | None = None  # of the lowest rank's call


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


@dataclass(frozen=True)
class Finding:
    """A fault of training, which stopped nothing."""

    session: str
    at: float
    diagnosis: Diagnosis
    needs_base: bool = False  # right programs do this too, so it counts only if it is new
    extent: int = 0  # how many parameters it concerns, where more would be news


@dataclass(frozen=True)
class StandInUse:
    session: str
    at: float
    library: str


Event = Collective | Fault | DeviceUse | StandInUse | Finding | Sample | Accept
