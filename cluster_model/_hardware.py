"""The machines under a job: where its GPUs are, and the state of the network between them.

A job knows its GPUs by their indices from 0. A spare's GPUs take over the indices of a node's.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from cluster_model._events import Collective
from cluster_model._meeting import Completed, Meeting
from cluster_model._timing import Timer

if TYPE_CHECKING:
    import c4
    import forestcoll
    from c4.timing import Probe, Transfer

_PROBE_BYTES = 1 << 28  # large, so that latency does not hide a lost bandwidth


class Hardware:
    """Raises `ValueError` for a topology that cannot be read, or is too small."""

    def __init__(self, gpus: int, topology: str | None, spares: int) -> None:
        self.tree_traffic: Counter[tuple[int, ...]] = Counter()  # bytes, by the two ranks
        self.spares: list[str] = []
        self._name, self._size = topology or "dgx-a100", gpus
        self._places: list[int] = [*range(gpus)]
        if topology or spares:
            self._set_aside(spares)
        self._timer = self._as_built = Timer(self._size, topology)
        self._timed: list[Collective] = []
        self._untimed: list[Completed] = []
        self._schedules: dict[object, bytes] = {}

    @property
    def is_damaged(self) -> bool:
        return self._timer is not self._as_built

    def place(self, gpu: int) -> int:
        return self._places[gpu]

    def node_of(self, gpu: int) -> str:
        return _node(self._topology.compute[self.place(gpu)])

    def usual_gpu(self, rank: int) -> int:
        return rank % len(self._places)

    def carry(self, meeting: Meeting, done: Completed | None) -> bytes | None:
        """Count what a meeting moved. For one that opens a collective along trees, its schedule."""
        issue = meeting.parts[0].issue
        if not issue.is_internal:
            self._untimed += [done] if done else []
        elif done:
            return self._schedule(done)
        elif meeting.parts[0].operation.is_transfer:
            self.tree_traffic[issue.members] += sum(part.issue.bytes for part in meeting.parts)
        return None

    def collectives(self) -> list[Collective]:
        """They are timed late, so that no rank waits for it, but before the hardware changes."""
        for done in self._untimed:
            facts = done.session, done.at, done.operation, done.ranks, done.bytes
            self._timed.append(Collective(*facts, self._seconds(done)))
        self._untimed.clear()
        return self._timed

    def check(self, rank: int, link: str | None) -> None:
        if rank >= len(self._places):
            raise ValueError(f"There is no rank {rank} on {len(self._places)} GPUs.")
        if link:
            near, far = link.split("/")
            Timer(self._size, self._name).slow_link(near, far, 1)

    def slow(self, part: int | str, factor: float) -> None:
        """A GPU's NIC, or the link "a/b". An infinite factor cuts it."""
        self.collectives()
        if not self.is_damaged:
            self._timer = Timer(self._size, self._name)
        if isinstance(part, int):
            self._timer.slow_nic(self.place(part), factor)
        else:
            near, far = part.split("/")
            self._timer.slow_link(near, far, factor)

    def repair(self) -> None:
        self.collectives()
        self._timer = self._as_built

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
            usual = self._as_built.transfer(*ends, size)
            delay = self._timer.transfer(*ends, size) / usual if usual else 1.0
            is_local = self.node_of(gpus[sender]) == self.node_of(gpus[receiver])
            return Transfer(sender, receiver, size, delay, "nvlink" if is_local else "network")

        ranks = sorted(gpus)
        rings = [zip(ranks, ranks[n:] + ranks[:n], strict=True) for n in {1, len(ranks) // 2}]
        return [probe(a, b, _PROBE_BYTES) for ring in rings for a, b in ring if a != b], probe

    def _schedule(self, done: Completed) -> bytes:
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
        root = None if done.root is None else self.place(done.root)
        return self._timer.seconds(
            done.operation, tuple(map(self.place, done.gpus)), done.bytes, root
        )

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


def _node(gpu: object) -> str:
    return str(gpu).partition(".")[0]
