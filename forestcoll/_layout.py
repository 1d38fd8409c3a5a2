"""The shape of a network, found without reading names: its fabrics and the boxes that they join."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import lcm

from forestcoll._flow import Inflow
from forestcoll._search import State


@dataclass(frozen=True)
class SwitchFabric:
    """A connected set of switches, and its GPUs grouped by what still joins them without it."""

    switches: frozenset[int]
    groups: Sequence[Sequence[int]]

    def lone_root(self, supply: Sequence[int]) -> int | None:
        """The only GPU that has supply, if this fabric alone joins it to all the others."""
        if sum(map(len, self.groups)) < len(supply):
            return None
        roots = [gpu for gpu, own in enumerate(supply) if own]
        return roots[0] if len(roots) == 1 and roots in self.groups else None

    def fineness(self, inflow: Inflow, supply: Sequence[int]) -> int:
        """Into how many each tree must divide for the ports' room to be spread over all groups."""
        ports = [inflow[gpu] for group in self.groups for gpu in group]
        rooms = sorted(
            sum([port[node] for node in self.switches.intersection(port)]) for port in ports
        )
        parts = -((1 - len(self.groups)) // max(1, rooms[len(rooms) // 2]))
        if self.lone_root(supply) is None or len(self.groups) == 2:
            return parts
        return lcm(parts * sum(supply), len(ports) - 1) // sum(supply)


def switch_fabrics(state: State) -> list[SwitchFabric]:
    """Return the fabrics, those with the fewest GPUs first."""
    nodes, gpu_count = range(len(state.inflow)), len(state.supply)
    neighbours = neighbours_of(state.inflow)
    fabrics = []
    for switches in components(neighbours, nodes[gpu_count:]):
        gpus = {node for switch in switches for node in neighbours[switch] if node < gpu_count}
        if len(gpus) < 2:
            continue
        parts = components(neighbours, set(nodes) - switches)
        # In order of their ports, so that GPUs in the same place are on the same rail.
        ports = {gpu: (min(neighbours[gpu] & switches), gpu) for gpu in gpus}
        groups = [sorted(part & gpus, key=ports.__getitem__) for part in parts if part & gpus]
        if len(groups) == 1:
            groups = [[gpu] for gpu in groups[0]]
        fabrics.append(SwitchFabric(frozenset(switches), groups))
    return sorted(fabrics, key=lambda fabric: sum(map(len, fabric.groups)))


def neighbours_of(inflow: Sequence[Iterable[int]]) -> list[set[int]]:
    neighbours = [set(sources) for sources in inflow]
    for target, sources in enumerate(inflow):
        for source in sources:
            neighbours[source].add(target)
    return neighbours


def components(neighbours: Sequence[set[int]], nodes: Iterable[int]) -> list[set[int]]:
    unseen = set(nodes)
    components = []
    for start in sorted(unseen):
        if start in unseen:
            unseen.remove(start)
            queue = [start]
            for node in queue:
                found = neighbours[node] & unseen
                unseen -= found
                queue += found
            components.append(set(queue))
    return components
