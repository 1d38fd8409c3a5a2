"""What rings and binary trees are built from: boxes, an order within each, and balanced routes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, pairwise
from math import exp, inf
from random import Random

from forestcoll._layout import components, neighbours_of
from forestcoll._topology import Topology

Route = tuple[int, ...]
# For each node, the bandwidth to or from each neighbour.
Arcs = Sequence[dict[int, float]]

# Annealing. Filling a link to its fair share costs about 1.
_MOVES_PER_HOP, _MOST_MOVES = 150, 100_000
_FIRST_HEAT, _COOLING = 6, 0.2
_COST_OF_NO_LINK = 25


class Network:
    """A topology by number, GPUs first, divided into boxes.

    Direct links join GPUs into a box. So do fabrics of switches, from the fastest down to the speed
    that would join them all. That one is the network between boxes; slower ones are a last resort.
    """

    def __init__(self, topology: Topology) -> None:
        self.nodes = topology.compute + topology.switches
        number = {node: index for index, node in enumerate(self.nodes)}
        self.outflow: Arcs = [{} for _ in self.nodes]
        self.inflow: Arcs = [{} for _ in self.nodes]
        for (source, target), rate in topology.links.items():
            near, far = number[source], number[target]
            self.outflow[near][far] = self.inflow[far][near] = rate.numerator / rate.denominator
        gpus, nodes = set(range(len(topology.compute))), set(number.values())
        neighbours = neighbours_of(self.inflow)

        def speed(fabric: set[int]) -> float:
            ports = (self.inflow[switch].items() for switch in fabric)
            return max((rate for port in ports for node, rate in port if node in gpus), default=0)

        inner: set[int] = set()
        outer: set[int] = set()
        parts = components(neighbours, gpus)
        fabrics = sorted(components(neighbours, nodes - gpus), key=speed, reverse=True)
        for _, alike in groupby(fabrics if len(parts) > 1 else (), key=speed):
            outer = set().union(*alike)
            joined = components(neighbours, gpus | inner | outer)
            if gpus <= joined[0]:
                break
            inner, parts = inner | outer, joined
        self.boxes = [sorted(part & gpus) for part in parts if not part.isdisjoint(gpus)]
        self.box_of = {gpu: number for number, box in enumerate(self.boxes) for gpu in box}
        # The GPUs of each box that have a port on the network.
        self.gates = [
            [gpu for gpu in box if not outer.isdisjoint(neighbours[gpu])] or box[:1]
            for box in self.boxes
        ]
        # No number of channels can carry more than the ports of a box.
        ports = outer or gpus
        rates = [
            [self.inflow[gpu][node] for gpu in own for node in ports.intersection(self.inflow[gpu])]
            for own in self.gates
        ]
        self.ceiling = min(map(sum, rates)) or inf
        # What a route may pass through, in order of preference.
        self.forwarders = (inner, inner | outer, nodes - gpus, nodes)

    def chains(self, count: int) -> list[list[list[int]]]:
        """For each of `count` channels, the order of the GPUs in each box, from gate to gate.

        Channels come in pairs, of which the second runs through each box backwards.
        """
        orders = [
            self._orders(*box, (count + 1) // 2) for box in zip(self.boxes, self.gates, strict=True)
        ]
        return [
            [box[channel // 2][:: -1 if channel % 2 else 1] for box in orders]
            for channel in range(count)
        ]

    def _orders(self, box: list[int], gates: list[int], count: int) -> list[list[int]]:
        ends = [
            (box.index(gates[2 * pair % len(gates)]), box.index(gates[(2 * pair + 1) % len(gates)]))
            for pair in range(count)
        ]
        place = {gpu: index for index, gpu in enumerate(box)}
        direct = [
            (place[gpu], place[other], rate)
            for gpu in box
            for other, rate in self.outflow[gpu].items()
            if other in place
        ]
        tours = _tours(len(box), tuple(direct), tuple(ends))
        return [[box[index] for index in tour[: len(box)]] for tour in tours]


@lru_cache
def _tours(
    size: int, links: tuple[tuple[int, int, float], ...], ends: tuple[tuple[int, int], ...]
) -> list[list[int]]:
    """Find a path through all nodes between each pair of ends, so that the links share the load.

    It anneals all paths together. A move reverses a stretch, which changes only two hops.
    """
    tours = [[a, *(node for node in range(size) if node not in (a, b)), b] for a, b in ends]
    if not links or size < 4:
        return tours
    slowest = min(rate for _, _, rate in links)
    width = [[0.0] * size for _ in range(size)]
    near: list[list[int]] = [[] for _ in range(size)]
    for a, b, rate in links:
        width[a][b] = width[b][a] = rate / slowest
        near[a].append(b)
    load = [[0] * size for _ in range(size)]
    mean = len(tours) * size / sum(width[a][b] / 2 for a, b, _ in links)

    def change(a: int, b: int, step: int) -> float:
        if not width[a][b]:
            return step * _COST_OF_NO_LINK
        before = load[a][b]
        load[a][b] = load[b][a] = before + step
        return ((before + step) ** 4 - before**4) / (width[a][b] * max(mean, 1)) ** 3

    cost = sum(change(a, b, 1) for tour in tours for a, b in pairwise(tour))
    best = cost, [list(tour) for tour in tours]
    rng, moves = Random(0), min(_MOST_MOVES, _MOVES_PER_HOP * size * len(tours))
    for move in range(moves):
        tour, shift = rng.choice(tours), rng.randrange(2)
        first = rng.randrange(len(tour))
        i, j = sorted((first - shift, tour.index(rng.choice(near[tour[first]] or tour)) - shift))
        if i < 0 or j - i < 2 or j + 1 == len(tour):
            continue
        a, b, c, d = tour[i], tour[i + 1], tour[j], tour[j + 1]
        hops = (a, b, -1), (c, d, -1), (a, c, 1), (b, d, 1)
        rise = sum([change(*hop) for hop in hops])
        if rise <= 0 or rng.random() < exp(-rise / (_FIRST_HEAT * _COOLING ** (move / moves))):
            tour[i + 1 : j + 1] = tour[j:i:-1]
            if (cost := cost + rise) < best[0] - 1e-9:
                best = cost, [list(tour) for tour in tours]
        else:
            for a, b, step in hops:
                change(a, b, -step)
    return best[1]


class Router:
    """Gives each hop the least loaded of its shortest routes."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._load: dict[tuple[int, int], int] = {}

    def route(self, source: int, target: int) -> Route:
        network = self._network
        leaves_box = network.box_of[source] != network.box_of[target]
        for forwarders in network.forwarders[leaves_box:]:
            if route := self._search(source, target, forwarders):
                break
        assert route, "the group was checked to be connected"
        load = self._load
        for link in pairwise(route):
            load[link] = load.get(link, 0) + 1
        return route

    def narrowest(self, channels: Iterable[Iterable[Route]]) -> Iterator[tuple[int, int, int]]:
        """Yield the link of each channel that gives each of its routes least, and their count."""
        outflow, load = self._network.outflow, self._load
        part = {link: outflow[link[0]][link[1]] / count for link, count in load.items()}
        for routes in channels:
            link = min(chain.from_iterable(map(pairwise, routes)), key=part.__getitem__)
            yield *link, load[link]

    def _search(self, source: int, target: int, forwarders: set[int]) -> Route | None:
        """Grow a level at a time from both ends, always at the one with fewer links to try."""
        arcs, load = (self._network.outflow, self._network.inflow), self._load
        if target in arcs[0][source]:
            return source, target
        if len(shared := forwarders.intersection(arcs[0][source], arcs[1][target])) == 1:
            return source, *shared, target
        # For each node reached from either end: the worst load on the way, their sum, and the way.
        found: list[dict[int, tuple[float, float, Route]]] = [
            {end: (0, 0, (end,))} for end in (source, target)
        ]
        levels = list(found)
        while not (met := levels[0].keys() & levels[1].keys()):
            work = [sum([len(arcs[side][node]) for node in levels[side]]) for side in (0, 1)]
            side = work[1] < work[0]
            level: dict[int, tuple[float, float, Route]] = {}
            for node, (worst, total, way) in levels[side].items():
                for other, rate in arcs[side][node].items():
                    if other not in found[side] and (
                        other in forwarders or other in levels[not side]
                    ):
                        use = (load.get((other, node) if side else (node, other), 0) + 1) / rate
                        offer = max(worst, use), total + use, (*way, other)
                        level[other] = min(offer, level.get(other, offer))
            if not level:
                return None
            found[side] = found[side] | level
            levels[side] = level
        *_, route = min(
            (max(out[0], back[0]), out[1] + back[1], out[2] + back[2][-2::-1])
            for out, back in ((levels[0][node], levels[1][node]) for node in met)
        )
        return route
