"""Switch removal by edge splitting, which leaves a feasible graph of GPUs alone.

Splitting takes capacity from the arcs of a path through switches and gives it to one logical arc
between the path's ends. It never raises a slack. In a feasible state where no switch sends more
than it receives, some split of a switch's remaining outflow is always feasible, so trying each
pair of its arcs once empties it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

from forestcoll._flow import Arc
from forestcoll._layout import SwitchFabric
from forestcoll._search import State, bits, search

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Split(NamedTuple):
    path: tuple[int, ...]
    amount: int


def remove_switches(state: State, fabrics: Sequence[SwitchFabric]) -> tuple[list[Split], State]:
    """Return the splits in order, and a state of the GPUs and logical arcs that they leave."""
    gpu_count = len(state.supply)
    # A fabric of one GPU, such as the NVSwitch of a group's only GPU in a box, leads nowhere.
    for switch in set(range(gpu_count, len(state.inflow))).difference(
        *(fabric.switches for fabric in fabrics)
    ):
        state.isolate(switch)

    def guess(trial: State) -> Iterator[Split]:
        for fabric in fabrics:
            yield from _spread_evenly(trial, fabric)
        yield from _empty_switches(trial)

    # Where uplinks fill first, a GPU is easily left with room that only it could fill.
    likely = [
        frozenset([gpu, *fabric.switches.intersection(state.inflow[gpu])])
        for fabric in fabrics
        for gpu, *others in fabric.groups
        if not others and len(fabric.switches) > 1
    ]
    splits, state = search(state, guess, lambda state: not any(_feeding_switches(state)), likely)
    return splits, State.of(state.inflow[:gpu_count], state.supply)


def _split(state: State, path: tuple[int, ...], amount: int) -> int:
    """Split as much of `amount` as the arcs and the known cuts allow, and return how much."""
    arcs, inside, outflow = list(pairwise(path)), state.membership, state.outflow
    entered = 0
    for source, target in arcs:
        entered |= inside[target] & ~inside[source]
        if (room := outflow[source].get(target, 0)) < amount:
            amount = room
    if amount and entered:
        # A cut loses each entry of the path, and regains one if the logical arc enters it.
        regained = inside[path[-1]] & ~inside[path[0]]
        lost: list[int] = []
        for source, target in arcs:
            entered = inside[target] & ~inside[source]
            lost += bits(entered & ~regained)
            regained &= ~entered
        for cut, entries in Counter(lost).items() if lost else ():
            amount = min(amount, state.slack[cut] // entries)
        for cut in lost:
            state.slack[cut] -= amount
    if amount:
        for source, target in arcs:
            state.add(source, target, -amount)
        if path[0] != path[-1]:
            state.add(path[0], path[-1], amount)
    return amount


def _spread_evenly(state: State, fabric: SwitchFabric) -> Iterator[Split]:
    """Join each GPU to its twin in every other group, then to the twin's neighbours.

    Even spreading keeps trees shallow and, on regular fabrics, is feasible as it stands.
    """
    router = _Router(state, fabric.switches)
    groups = fabric.groups
    gpus = [gpu for group in groups for gpu in group]
    if (root := fabric.lone_root(state.supply)) is not None:
        # All data comes from one GPU. Trees are shallowest if each starts with one arc from it.
        groups = [group for group in groups if group != [root]]
        gpus.remove(root)
        most = state.supply[root] // len(gpus) if len(groups) > 1 else inf
        yield from _share(state, router, [(root, gpu) for gpu in gpus], most)
        yield from _share(state, router, [(gpu, root) for gpu in gpus], most)
    # A fabric that fills up before every pair is served then has arcs of all lengths, not a chain.
    distances = sorted(range(1, len(groups)), key=lambda distance: distance * _GOLDEN_RATIO % 1)
    for shift in range(max(map(len, groups))):
        if not (sending := router.room(state.outflow, gpus)):
            return
        pairs = [
            (source, other[(index + shift) % len(other)])
            for distance in distances
            for group, other in zip(groups, [*groups[distance:], *groups[:distance]], strict=True)
            for index, source in enumerate(group)
            if source in sending
        ]
        yield from _share(state, router, pairs)


def _share(state: State, router: _Router, pairs: list[Arc], most: float = inf) -> Iterator[Split]:
    """Divide the ports' room equally among the pairs, until each is blocked or has the most."""
    given = dict.fromkeys(pairs, 0)
    while pairs:
        sending = router.room(state.outflow, {source for source, _ in pairs})
        receiving = router.room(state.inflow, {target for _, target in pairs})
        pairs = [pair for pair in pairs if pair[0] in sending and pair[1] in receiving]
        for room, ends in zip((sending, receiving), zip(*pairs, strict=True), strict=False):
            for gpu, count in Counter(ends).items():
                room[gpu] = room[gpu] // count or 1
        unblocked = []
        for pair in pairs:
            quota = int(min(sending[pair[0]], receiving[pair[1]], most - given[pair]))
            if quota and (path := router.path(*pair)) and (amount := _split(state, path, quota)):
                given[pair] += amount
                unblocked.append(pair)
                yield Split(path, amount)
        pairs = unblocked


class _Router:
    """Shortest paths with room through one fabric, remembered until they fill up."""

    def __init__(self, state: State, switches: frozenset[int]) -> None:
        self._state = state
        self._switches = set(switches)
        # From each switch, the others by distance. Those that prove to be cut off are dropped.
        self._levels: dict[int, list[set[int]]] = {}
        self._between: dict[Arc, tuple[int, ...]] = {}

    def room(self, arcs: Sequence[dict[int, int]], gpus: Iterable[int]) -> dict[int, int]:
        """Return the room between the fabric and each GPU that has any."""
        return {
            gpu: sum(map(arcs[gpu].__getitem__, ports))
            for gpu in gpus
            if (ports := self._ports(arcs[gpu]))
        }

    def path(self, source: int, target: int) -> tuple[int, ...] | None:
        for switch in self._switches if len(self._switches) == 1 else ():
            has_room = (
                switch in self._state.outflow[source] and switch in self._state.inflow[target]
            )
            return (source, switch, target) if has_room else None
        paths = [
            path
            for first in self._ports(self._state.outflow[source])
            for last in self._ports(self._state.inflow[target])
            if (path := self._switch_path(first, last))
        ]
        return (source, *min(paths, key=len), target) if paths else None

    def _ports(self, arcs: dict[int, int]) -> set[int]:
        return arcs.keys() & self._switches

    def _switch_path(self, first: int, last: int) -> tuple[int, ...]:
        outflow, path = self._state.outflow, self._between.get((first, last))
        if path is None or any(target not in outflow[source] for source, target in pairwise(path)):
            path = self._between[first, last] = self._way_back(
                last, self._levels.get(first, [])
            ) or self._way_back(last, self._survey(first))
        return path

    def _survey(self, first: int) -> list[set[int]]:
        levels = self._levels[first] = [{first}]
        unseen = set(self._switches - {first})
        while found := unseen & set().union(*map(self._state.outflow.__getitem__, levels[-1])):
            levels.append(found)
            unseen -= found
        return levels

    def _way_back(self, last: int, levels: list[set[int]]) -> tuple[int, ...]:
        """Step a level at a time by the widest arc, so that parallel switches fill evenly."""
        distance = next((at for at, level in enumerate(levels) if last in level), None)
        if distance is None:
            return ()
        way = [last]
        while 0 < len(way) <= distance:
            arcs = self._state.inflow[way[-1]]
            if nearer := arcs.keys() & levels[distance - len(way)]:
                way.append(max(nearer, key=arcs.__getitem__))
            else:
                dead_end = way.pop()
                levels[distance - len(way)].remove(dead_end)
        return tuple(way[::-1])


def _empty_switches(state: State) -> Iterator[Split]:
    """Pair whatever arcs remain, switch by switch. Stop at one that the known cuts leave stuck."""
    for switch in _feeding_switches(state):
        inflow, outflow = state.inflow[switch], state.outflow[switch]
        for target in list(outflow):
            # A loop back to the source only throws capacity away, so it comes last.
            for source in sorted(inflow, key=lambda node: node == target):
                path = (source, switch, target)
                if amount := _split(state, path, outflow[target]):
                    yield Split(path, amount)
                if target not in outflow:
                    break
            else:
                return
        # The surplus leads nowhere. Cuts that hold this switch now overstate their slack, which
        # is harmless: no sweep returns a set with an isolated node.
        state.isolate(switch)


def _feeding_switches(state: State) -> Iterator[int]:
    """Yield a switch with an arc to a GPU for as long as there is one. The rest are of no use."""
    gpu_count = len(state.supply)
    for arcs in state.inflow[:gpu_count]:
        while switches := [source for source in arcs if source >= gpu_count]:
            yield min(switches)
