"""What the simulated cluster saw, summed up for a test or a command."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

import cluster_model
from c4 import Diagnosis
from fastci_action.evidence.model import Communication
from fastci_action.execute.observation import Observation

_MOST_STEPS = 100


class Step(Struct, frozen=True):
    """A collective on a test's timeline."""

    operation: str
    ranks: tuple[int, ...]
    bytes: int
    simulated_s: float


@dataclass(frozen=True)
class Activity:
    gpus: int
    communication: Communication
    pattern: tuple[str, ...]
    diagnoses: tuple[Diagnosis, ...]
    timeline: tuple[Step, ...] = ()  # the last collectives, which are those before a fault
    observation: Observation = field(default_factory=Observation)
    libraries: tuple[str, ...] = ()  # that stand-ins took the place of

    @classmethod
    def of(
        cls, events: Sequence[cluster_model.Event], has_failed: bool = False, root: Path = Path()
    ) -> "Activity":
        devices, collectives = set(), []
        diagnoses: dict[str, Diagnosis] = {}  # by its words, as a race may recur at each step
        for event in events:
            if isinstance(event, cluster_model.DeviceUse):
                devices.add(event.device)
            elif isinstance(event, cluster_model.Collective):
                collectives.append(event)
            elif not isinstance(event, cluster_model.Fault):
                continue
            elif not event.injected and (has_failed or not event.survivable):
                # Whether the job survives those two is for the job to show.
                diagnoses.setdefault(event.diagnosis.message, event.diagnosis)
        communication = Communication(
            collectives=len(collectives),
            bytes=sum(each.bytes for each in collectives),
            simulated_s=sum(each.simulated_s for each in collectives),
        )
        pattern = sorted({f"{each.operation}{list(each.ranks)}" for each in collectives})
        timeline = tuple(
            Step(each.operation, each.ranks, each.bytes, each.simulated_s)
            for each in collectives[-_MOST_STEPS:]
        )
        facts = len(devices), communication, tuple(pattern), (*diagnoses.values(),), timeline
        libraries = {each.library for each in events if isinstance(each, cluster_model.StandInUse)}
        return cls(*facts, Observation(events, root), tuple(sorted(libraries)))
