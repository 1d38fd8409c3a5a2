"""How long an operation of the simulated cluster would take on its fabric, routed by C4P."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cluster_model.fabric import Fabric


class Timer:
    """`topology` is what `cluster_model.topology.load` takes; by default, DGX A100 servers.

    It is read at first use. A fault holds for all that is timed after it.
    """

    def __init__(self, gpus: int, topology: str | None = None) -> None:
        self._gpus, self._topology = gpus, topology or "dgx-a100"

    def seconds(self, operation: str, gpus: tuple[int, ...], size: int, root: int | None) -> float:
        """Infinite if cut links have split the group."""
        distinct = tuple(dict.fromkeys(gpus))
        if len(distinct) < 2:
            return 0.0
        from cluster_model.fabric import Unreachable

        try:
            return self._fabric.seconds(operation, distinct, size, root)
        except Unreachable:
            return math.inf

    def transfer(self, sender: int, receiver: int, size: int) -> float:
        return self.seconds("send_recv", (sender, receiver), size, None)

    def slow_link(self, a: int | str, b: int | str, factor: float) -> None:
        """An end is a GPU's index or a node's name. A factor of `math.inf` cuts, and 1 repairs."""
        near, far = (self._fabric.name_of(end) if isinstance(end, int) else end for end in (a, b))
        self._fabric.slow_link(near, far, factor)

    def slow_nic(self, gpu: int, factor: float) -> None:
        """As `slow_link`, for the GPU's NIC or, in a cluster of one server, all of its links."""
        self._fabric.slow_nic(gpu, factor)

    @cached_property
    def _fabric(self) -> Fabric:
        # Imported late: a run without a collective should not pay for ForestColl.
        from cluster_model.fabric import Fabric
        from cluster_model.topology import load

        return Fabric(load(self._topology, self._gpus))
