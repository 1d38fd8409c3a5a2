"""The feasibility test that every stage uses.

Nodes are numbered with the GPUs first. Each GPU has a supply, which must reach all other GPUs.
The *slack* of a set of nodes is the capacity that enters it less the supply outside it. A state is
*feasible* when no set that holds a GPU has negative slack.
"""

from collections.abc import Sequence
from typing import TypeVar

Key = TypeVar("Key")
Arc = tuple[int, int]
Cut = frozenset[int]
# `inflow[target][source]` is the capacity of the arc from source to target, never 0.
Inflow = Sequence[dict[int, int]]


def capacity_into(inflow: Inflow, cut: Cut) -> int:
    return sum(room for node in cut for source, room in inflow[node].items() if source not in cut)


def violated_cuts(inflow: Inflow, supply: Sequence[int]) -> list[Cut]:
    """Return sets of negative slack, the worst of all among them; none if the state is feasible.

    Each GPU in turn pulls the total supply, all in one residual graph. A GPU that has had its turn
    keeps its flow and becomes an endless source: the sets that hold it are already covered, the
    others keep their slack, and later GPUs find supply a hop or two away.
    """
    total = sum(supply)
    residual = [dict(arcs) for arcs in inflow]
    sources = dict(enumerate(supply))
    cuts = []
    for gpu in range(len(supply)):
        if cut := pull(residual, sources, gpu, total - sources[gpu]):
            cuts.append(cut)
        sources[gpu] = total * len(supply)
    return cuts


class Residual:
    """A feasible state from which arcs are removed one proven unit at a time."""

    def __init__(self, inflow: Inflow, supply: Sequence[int]) -> None:
        self._residual = [dict(arcs) for arcs in inflow]
        self._sources = dict(enumerate(supply))
        self._total = sum(supply)

    def remove_unit(self, source: int, target: int) -> Cut | None:
        """Remove a unit of an arc into a GPU, or return a set with no slack that the arc enters."""
        # With all supply moved to the target, a set around it has its slack as residual inflow.
        pull(self._residual, self._sources, target, self._total - self._sources.get(target, 0))
        self._sources = {target: self._total}
        if cut := pull(self._residual, {source: 1}, target, 1):
            return cut
        # That unit now flows on the arc or round it. Cancel it together with the arc's capacity.
        reduce_arc(self._residual[source], target, 1)
        return None


def pull(residual: Inflow, sources: dict[int, int], sink: int, need: int) -> Cut | None:
    """Move `need` units to the sink. If they do not fit, return the nodes that can reach it."""
    while need > 0:
        need_before = need
        towards_sink = {sink: sink}
        unseen = set(range(len(residual)))
        unseen.remove(sink)
        queue = [sink]
        for node in queue:
            for source in residual[node].keys() & unseen:
                towards_sink[source] = node
                if left := sources.get(source):
                    moved = _augment(residual, towards_sink, source, min(need, left))
                    sources[source] -= moved
                    need -= moved
                    if not need:
                        return None
                    if not moved:
                        break
                    if moved < left:
                        # This path is full, but another may still reach the source.
                        continue
                unseen.remove(source)
                queue.append(source)
        if need == need_before:
            return frozenset(queue)
    return None


def _augment(residual: Inflow, towards_sink: dict[int, int], source: int, amount: int) -> int:
    node = source
    while (target := towards_sink[node]) != node:
        if (room := residual[target].get(node, 0)) < amount:
            if not room:
                return 0
            amount = room
        node = target
    node = source
    while (target := towards_sink[node]) != node:
        reduce_arc(residual[target], node, amount)
        residual[node][target] = residual[node].get(target, 0) + amount
        node = target
    return amount


def reduce_arc(arcs: dict[Key, int], node: Key, amount: int) -> None:
    if room := arcs[node] - amount:
        arcs[node] = room
    else:
        del arcs[node]
