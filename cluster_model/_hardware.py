"""The machines under a job: where its GPUs are, and the state of the network between them.

A job knows its GPUs by their indices from 0. A spare's GPUs take over the indices of a node's.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from cluster_model._events import Collective

if TYPE_CHECKING:
    import c4
    import forestcoll
    from c4.timing import Probe, Transfer
    from cluster_model.fabric import Fabric

_PROBE_BYTES = 1 << 28  # large, so that latency does not hide a lost bandwidth


@dataclass(frozen=True, slots=True)
class Completed:
    session: str
    at: float
    operation: str
    ranks: tuple[int, ...]
    gpus: tuple[int, ...]
    bytes: int
    root: int | None  # a GPU
    ignores_faults: bool = False
    location: str | None = None


class Hardware:
    """Raises `ValueError` for a topology that cannot be read, or is too small."""

    def __init__(self, gpus: int, topology: str | None, spares: int) -> None:
        self.tree_traffic: Counter[tuple[int, ...]] = Counter()  # bytes, by the two ranks
        self.spares: list[str] = []
        self._name, self._size = topology or "dgx-a100", gpus
        self._places: list[int] = [*range(gpus)]
        if topology or spares:
            self._set_aside(spares)
        self._damaged: Fabric | None = None
        self._timed: list[Collective] = []
        self._untimed: list[Completed] = []
        self._schedules: dict[object, bytes] = {}

    @property
    def is_damaged(self) -> bool:
        return self._damaged is not None

    def place(self, gpu: int) -> int:
        return self._places[gpu]

    def node_of(self, gpu: int) -> str:
        return _node(self._topology.compute[self.place(gpu)])

    def usual_gpu(self, rank: int) -> int:
        return rank % len(self._places)

    def record(self, done: Completed) -> None:
        self._untimed.append(done)

    def collectives(self) -> list[Collective]:
        """They are timed late, so that no rank waits for it, but before the hardware changes."""
        for done in self._untimed:
            facts = done.session, done.at, done.operation, done.ranks, done.bytes
            self._timed.append(Collective(*facts, self._seconds(done), done.location))
        self._untimed.clear()
        return self._timed

    def check(self, rank: int, link: str | None) -> None:
        if rank >= len(self._places):
            raise ValueError(f"There is no rank {rank} on {len(self._places)} GPUs.")
        if link:
            near, far = link.split("/")
            self._new_fabric().slow_link(near, far, 1)

    def slow(self, part: int | str, factor: float) -> None:
        """A GPU's NIC, or the link "a/b". An infinite factor cuts it."""
        self.collectives()
        self._damaged = self._damaged or self._new_fabric()
        if isinstance(part, int):
            self._damaged.slow_nic(self.place(part), factor)
        else:
            near, far = part.split("/")
            self._damaged.slow_link(near, far, factor)

    def repair(self) -> None:
        self.collectives()
        self._damaged = None

    def replace(self, node: str, spare: str) -> None:
        self.collectives()
        self.spares.remove(spare)
        moved = dict(zip(self._nodes()[node], self._nodes()[spare], strict=False))
        self._places = [moved.get(place, place) for place in self._places]

    def obstacle(self, done: Completed) -> c4.Diagnosis | None:
        """Why a collective that all its ranks have entered cannot finish, if it cannot."""
        if not self.is_damaged or self._seconds(done) < math.inf:
            return None
        from c4.timing import diagnose_timing

        transfers, probe = self.survey(dict(zip(done.ranks, done.gpus, strict=True)))
        found = (fault.diagnosis for fault in diagnose_timing((), transfers, probe=probe))
        return min(found, key=lambda diagnosis: len(diagnosis.ranks))  # the most exact

    def survey(self, gpus: Mapping[int, int]) -> tuple[list[Transfer], Probe]:
        """Messages along two rings of ranks, and a way to send more. Each is timed as a multiple
        of what it took on the hardware as built, which makes unequal links comparable."""
        from c4.timing import Transfer

        def probe(sender: int, receiver: int, size: int) -> Transfer:
            ends = self.place(gpus[sender]), self.place(gpus[receiver])
            usual, now = (
                _seconds_on(fabric, "send_recv", ends, size, None)
                for fabric in (self._as_built, self._damaged or self._as_built)
            )
            delay = now / usual if usual else 1.0
            is_local = self.node_of(gpus[sender]) == self.node_of(gpus[receiver])
            return Transfer(sender, receiver, size, delay, "nvlink" if is_local else "network")

        ranks = sorted(gpus)
        rings = [zip(ranks, ranks[n:] + ranks[:n], strict=True) for n in {1, len(ranks) // 2}]
        return [probe(a, b, _PROBE_BYTES) for ring in rings for a, b in ring if a != b], probe

    def schedule(self, done: Completed) -> bytes:
        """ForestColl's, as JSON, with the GPUs in the order of their ranks."""
        import forestcoll
        from cluster_model.fabric._plans import SCHEDULED

        gpus = tuple(self._topology.compute[self.place(gpu)] for gpu in done.gpus)
        root = None if done.root is None else self._topology.compute[self.place(done.root)]
        if (key := (done.operation, gpus, root)) not in self._schedules:
            request = self._topology, SCHEDULED[done.operation]
            try:
                schedule = forestcoll.solve(*request, gpus=gpus, root=root)
            except forestcoll.TopologyError:  # the group is joined only through other GPUs
                schedule = forestcoll.solve(*request, gpus=gpus, root=root, relay=True)
            self._schedules[key] = schedule.to_json().encode()
        return self._schedules[key]

    def _seconds(self, done: Completed) -> float:
        if len(set(done.gpus)) < 2:
            return 0.0
        places = tuple(map(self.place, done.gpus))
        root = None if done.root is None else self.place(done.root)
        fabric = self._damaged if self._damaged and not done.ignores_faults else self._as_built
        return _seconds_on(fabric, done.operation, places, done.bytes, root)

    def _new_fabric(self) -> Fabric:
        # Imported late: a run without a collective should not pay for ForestColl.
        from cluster_model.fabric import Fabric

        return Fabric(self._topology)

    @cached_property
    def _as_built(self) -> Fabric:
        return self._new_fabric()

    def _set_aside(self, spares: int) -> None:
        used = [places for places in self._nodes().values() if places[0] < self._size]
        if spares:
            self._size = sum(map(len, used)) + spares * max(map(len, used))
            del self._topology
            self.spares = list(self._nodes())[len(used) :][:spares]

    def _nodes(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for place, name in enumerate(self._topology.compute):
            nodes[_node(name)].append(place)
        return nodes

    @cached_property
    def _topology(self) -> forestcoll.Topology:
        from cluster_model.topology import load

        return load(self._name, self._size)


def _seconds_on(
    fabric: Fabric, operation: str, places: tuple[int, ...], size: int, root: int | None
) -> float:
    """Infinite if cut links have split the group."""
    from cluster_model.fabric import Unreachable

    distinct = tuple(dict.fromkeys(places))
    try:
        return fabric.seconds(operation, distinct, size, root) if len(distinct) > 1 else 0.0
    except Unreachable:
        return math.inf


def _node(gpu: object) -> str:
    return str(gpu).partition(".")[0]
