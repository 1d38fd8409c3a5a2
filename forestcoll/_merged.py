"""Identical boxes on a network that is not itself symmetric, such as a fat-tree with a short pod.

Each connected set of switches is merged into one, which can only raise the optimum. If the merged
network's trees can then be routed through the real switches, they are optimal. Passing the data
from box to box, mostly to near ones, leaves fewer flows to route and more room for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from heapq import heappop, heappush
from math import ceil

from forestcoll._boxes import by_symmetry
from forestcoll._copies import Copies
from forestcoll._exact import add_up, in_integers
from forestcoll._forest import Problem
from forestcoll._layout import components, neighbours_of
from forestcoll._planner import Planner
from forestcoll._schedule import Bottleneck, Path, Tree
from forestcoll._topology import Node

_MOST_FLOWS = 100_000


def by_merging(
    whole: Problem, solve: Callable[[Problem], Sequence[Tree]]
) -> tuple[Copies, Bottleneck] | None:
    nodes = whole.nodes
    fabrics = components(
        neighbours := neighbours_of(whole.inflow), range(len(whole.gpus), len(nodes))
    )
    if len(fabrics) == len(whole.switches):
        return None
    merged = dict(zip(nodes, nodes, strict=True))
    merged |= {
        nodes[switch]: nodes[first]
        for fabric in fabrics
        for first in [min(fabric)]
        for switch in fabric
    }
    links = add_up(
        ([(merged[near], merged[far])], rate)
        for (near, far), rate in whole.links.items()
        if merged[near] != merged[far]
    )
    switches = tuple(switch for switch in whole.switches if merged[switch] == switch)
    if not (found := by_symmetry(Problem(whole.gpus, switches, links, whole.shards), solve)):
        return None
    copies, cut = found
    place = {nodes[node]: at for at, node in enumerate(_near_first(neighbours, len(whole.gpus)))}
    copies = replace(
        copies, names=sorted(copies.names, key=lambda names: place[names[whole.gpus[0]]])
    )
    boxes, inside = len(copies.names), set(cut.nodes)
    for hops in range(1, boxes.bit_length() + 1):
        radix = ceil(boxes ** (1 / hops) - 1e-9)
        if hops * (radix - 1) * len(whole.gpus) <= _MOST_FLOWS:
            copies = replace(copies, feeders={box: _feeder(box, radix) for box in range(1, boxes)})
            if routes := _routes(whole, merged, copies, cut.bandwidth / cut.share):
                around = whole.cut_around(node for node in nodes if merged[node] in inside)
                return replace(copies, routes=routes), around
    return None


def _near_first(neighbours: Sequence[set[int]], gpu_count: int) -> Iterator[int]:
    """Walk the network, and climb to a higher tier of switches only when nothing lower is left."""
    tiers = dict.fromkeys(queue := list(range(gpu_count)), 0)
    for node in queue:
        above = neighbours[node].difference(tiers)
        tiers |= dict.fromkeys(above, tiers[node] + 1)
        queue += above
    del tiers[0]
    heap = [(0, 0)]
    while heap:
        yield (node := heappop(heap)[1])
        for other in neighbours[node] & tiers.keys():
            heappush(heap, (tiers.pop(other), other))


def _feeder(box: int, radix: int) -> int:
    """Clear the lowest digit that is not 0."""
    return box - box % radix if box % radix else radix * _feeder(box // radix, radix)


def _routes(
    whole: Problem, merged: Mapping[Node, Node], copies: Copies, algbw: Fraction
) -> dict[Path, Path] | None:
    """Route each flow whole, the widest first; give up if one does not fit."""
    number = {node: index for index, node in enumerate(whole.nodes)}
    stand_ins = {first for switch, first in merged.items() if switch != first}
    kinds = [kind for kind in copies.alike() if not all(map(stand_ins.isdisjoint, kind[0]))]
    unit = algbw * whole.scale / len(whole.gpus)
    amounts, scale = in_integers({kind: share * unit for kind, (_, share) in enumerate(kinds)})
    fabric = [number[merged[node]] for node in whole.nodes]
    planner = Planner(
        [{near: rate * scale for near, rate in arcs.items()} for arcs in whole.inflow], fabric
    )
    routes = {}
    for kind in sorted(amounts, key=lambda kind: -amounts[kind]):
        for path in kinds[kind][0]:
            source, switch, target = map(number.__getitem__, path)
            if not (stops := planner.take(source, switch, target, amounts[kind])):
                return None
            routes[path] = tuple([whole.nodes[stop] for stop in stops])
    return routes
