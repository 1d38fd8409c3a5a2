"""Fits many small flows into a fabric of switches, each on one wide shortest route."""

from collections import defaultdict
from itertools import pairwise

from forestcoll._flow import Arc

_LONGEST_ROUTE = 32
# Ways compared at each step. With only one, the links near the source would fill unevenly.
_CHOICES = 3
# A route is used again until it has carried this part of its room.
_PARTS = 6

# The least room on a route, and its switches.
_Way = tuple[int, list[int]]


class Planner:
    """`inflow` is the room on each link, and `fabric` names each node's set of switches."""

    def __init__(self, inflow: list[dict[int, int]], fabric: list[int]) -> None:
        self._room = inflow
        self._widest_link = max(room for arcs in inflow for room in arcs.values())
        self._onward: list[set[int]] = [set() for _ in inflow]
        self._ports: dict[Arc, list[Arc]] = defaultdict(list)
        for far, arcs in enumerate(inflow):
            for near in arcs:
                if fabric[near] == fabric[far]:
                    self._onward[near].add(far)
                else:
                    self._ports[fabric[near], fabric[far]].append((near, far))
        self._levels: dict[int, list[set[int]]] = {}
        self._kept: dict[Arc, _Way] = {}

    def take(self, source: int, fabric: int, target: int, amount: int) -> list[int] | None:
        """Reserve a route between two GPUs, if one has room."""
        first, last = self._port(source, fabric)[1], self._port(fabric, target)[0]
        allowance, middle = self._kept.get((first, last), (0, []))
        if allowance < amount or not self._fits([source, *middle, target], amount):
            width, middle = self._widest(last, self._between(first, last), amount, {})
            if not middle or not self._fits([source, *middle, target], amount):
                return None
            allowance = width // _PARTS
        self._kept[first, last] = allowance - amount, middle
        for near, far in pairwise(stops := [source, *middle, target]):
            self._room[far][near] -= amount
        return stops

    def _port(self, near: int, far: int) -> Arc:
        ports = self._ports[near, far]
        return (
            ports[0] if len(ports) == 1 else max(ports, key=lambda arc: self._room[arc[1]][arc[0]])
        )

    def _fits(self, stops: list[int], amount: int) -> bool:
        return min([self._room[far][near] for near, far in pairwise(stops)]) >= amount

    def _between(self, first: int, last: int) -> list[set[int]]:
        """The switches at each distance from the first that is less than the last's."""
        levels = self._levels.setdefault(first, [{first}])
        for distance in range(_LONGEST_ROUTE):
            if last in levels[distance]:
                return levels[:distance]
            if distance + 1 == len(levels):
                onward = [self._onward[near] for near in levels[-1]]
                levels.append(set().union(*onward).difference(*levels))
        return [set()]

    def _widest(
        self, last: int, levels: list[set[int]], amount: int, known: dict[int, _Way]
    ) -> _Way:
        if not levels:
            return self._widest_link, [last]
        arcs, earlier, choices = self._room[last], levels[:-1], _CHOICES
        best: _Way = amount - 1, []
        for near in sorted(arcs.keys() & levels[-1], key=arcs.__getitem__, reverse=True):
            if arcs[near] <= best[0] or not choices:
                break
            if near not in known:
                known[near] = self._widest(near, earlier, amount, known)
            width, way = known[near]
            choices -= bool(way)
            if width > best[0]:
                best = min(width, arcs[near]), [*way, last]
        return best
