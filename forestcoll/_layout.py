"""The shape of a network, found without reading names: its fabrics and the boxes that they join."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from forestcoll._search import State


@dataclass(frozen=True)
class SwitchFabric:
    """A connected set of switches, and its GPUs grouped by what still joins them without it."""

    switches: frozenset[int]
    groups: Sequence[Sequence[int]]


def switch_fabrics(state: State) -> list[SwitchFabric]:
    """Return the fabrics, those with the fewest GPUs first."""
    nodes, gpu_count = range(len(state.inflow)), len(state.supply)
    neighbours = [state.inflow[node].keys() | state.outflow[node].keys() for node in nodes]
    fabrics = []
    for switches in components(neighbours, nodes[gpu_count:]):
        gpus = {node for switch in switches for node in neighbours[switch] if node < gpu_count}
        if len(gpus) < 2:
            continue
        parts = components(neighbours, set(nodes) - switches)
        groups = [sorted(part & gpus) for part in parts if part & gpus]
        if len(groups) == 1:
            groups = [[gpu] for gpu in groups[0]]
        fabrics.append(SwitchFabric(frozenset(switches), groups))
    return sorted(fabrics, key=lambda fabric: sum(map(len, fabric.groups)))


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
