"""Leaf-spine and three-tier networks: how many switches they take, and how they are wired."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Literal

from forestcoll import TopologyError


@dataclass(frozen=True)
class Clos:
    """Every leaf has `up` cables to the tier above. Above the leaves nothing is oversubscribed."""

    switch_ports: int
    nics: int
    rails: int  # NIC i is on rail i mod `rails`, and each rail has leaves of its own
    planes: int  # as has each port of a NIC
    down: int
    up: int
    leaves: int
    tiers: int

    @classmethod
    def holding(
        cls,
        nics: int,
        switch_ports: int,
        oversubscription: float,
        rails: int,
        planes: int,
        tiers: Literal[2, 3] | None,
    ) -> "Clos":
        """Without `tiers`, as few as will do."""
        if tiers is None and rails * planes == 1 and nics <= switch_ports:
            return cls(switch_ports, nics, rails, planes, switch_ports, 0, 1, 1)
        up = ceil(switch_ports / (1 + oversubscription) - 1e-9)
        down = switch_ports - up
        leaves = ceil(nics / rails / down) * rails * planes
        tiers = tiers or (2 if leaves <= switch_ports else 3)
        most = switch_ports * (switch_ports // 2) ** (tiers - 2)
        if leaves > most:
            raise TopologyError(
                f"{tiers} tiers of {switch_ports}-port switches hold "
                f"{most // (rails * planes) * rails * down:,} NICs, not {nics:,}"
            )
        return cls(switch_ports, nics, rails, planes, down, up, leaves, tiers)

    @property
    def pod(self) -> int:
        """How many leaves share their spines."""
        return self.switch_ports // 2 if self.tiers == 3 else self.leaves

    @property
    def switches(self) -> tuple[int, ...]:
        """By tier. A top switch with ports to spare takes several cables from each one below."""
        pods = ceil(self.leaves / self.pod)
        if self.tiers == 3:
            cores = self.up * ceil(self.pod / (self.switch_ports // pods))
            return self.leaves, pods * self.up, cores
        return (self.leaves, ceil(self.up / (self.switch_ports // self.leaves)))[: self.tiers]

    @property
    def cables(self) -> tuple[int, ...]:
        """By the tier at their upper end."""
        to_cores = ceil(self.leaves / self.pod) * self.up * self.pod
        return (self.nics * self.planes, self.leaves * self.up, to_cores)[: self.tiers]

    def leaves_of(self, nic: int) -> list[str]:
        place, rail = divmod(nic, self.rails)
        first = (place // self.down * self.rails + rail) * self.planes
        return [f"leaf{first + plane}" for plane in range(self.planes)]

    def uplinks(self) -> Iterator[tuple[str, str]]:
        """Parallel cables get a top switch each, so that they collide and fail one by one."""
        for leaf in range(self.leaves):
            first = leaf // self.pod * self.up
            yield from ((f"leaf{leaf}", f"spine{first + port}") for port in range(self.up))
        for spine in range(self.switches[1] if self.tiers == 3 else 0):
            first = spine % self.up * self.pod
            yield from ((f"spine{spine}", f"core{first + port}") for port in range(self.pod))
