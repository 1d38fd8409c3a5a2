"""Finds identical boxes round a core of switches, from the links alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from forestcoll._layout import components, neighbours_of
from forestcoll._search import State

# Wrong guesses allowed in matching one box to another.
_RETRIES = 64
_Colours = dict[int, int]


class Symmetry(NamedTuple):
    """Boxes whose nodes correspond by position, GPUs first, and have the same links to the core."""

    core: list[int]
    boxes: list[list[int]]


def find_symmetry(state: State) -> Symmetry | None:
    gpu_count = len(state.supply)
    neighbours = neighbours_of(state.inflow)
    served = _gpus_served(neighbours, gpu_count)

    def height(switch: int) -> tuple[int, int]:
        return served[switch], -max(state.inflow[switch].values(), default=0)

    core: set[int] = set()
    for _, tier in groupby(sorted(served, key=height, reverse=True), key=height):
        core.update(tier)
        parts = components(neighbours, set(range(len(neighbours))) - core)
        boxes = [sorted(part) for part in parts if min(part) < gpu_count]
        if len(boxes) > 1:
            break
    else:
        return None
    if len(boxes) == gpu_count or len({len(box) for box in boxes}) > 1:
        return None
    model = _Box(state, boxes[0])
    for index, box in enumerate(boxes[1:], 1):
        if not (matched := model.match(box)):
            return None
        boxes[index] = matched
    return Symmetry(sorted(core), boxes)


def _gpus_served(neighbours: Sequence[set[int]], gpu_count: int) -> dict[int, int]:
    """For each switch, how many GPUs are its nearest."""
    level = nearest = {gpu: 1 << gpu for gpu in range(gpu_count)}
    while level:
        above: dict[int, int] = {}
        for node, gpus in level.items():
            for switch in neighbours[node].difference(nearest):
                above[switch] = above.get(switch, 0) | gpus
        level, nearest = above, nearest | above
    return {node: gpus.bit_count() for node, gpus in nearest.items() if node >= gpu_count}


class _Box:
    """A box to which others are matched, by refining colours and singling out nodes."""

    def __init__(self, state: State, nodes: list[int]) -> None:
        self._state, self._nodes = state, nodes
        self._links = self._links_of(nodes)
        self._stages: list[_Colours] = []
        self._retries = 0

    def match(self, nodes: list[int]) -> list[int] | None:
        """Put another box's nodes in this one's order. Most files list them so already."""
        if self._links_of(nodes) == self._links:
            return nodes
        self._retries = _RETRIES
        self._stages = self._stages or [self._first_colours(self._nodes)]
        return self._extend(self._first_colours(nodes), 0)

    def _links_of(self, nodes: list[int]) -> list[object]:
        place = {node: ~index for index, node in enumerate(nodes)}
        return [sum(node < len(self._state.supply) for node in nodes)] + [
            {place.get(other, other): rate for other, rate in arcs[node].items()}
            for node in nodes
            for arcs in (self._state.inflow, self._state.outflow)
        ]

    def _extend(self, colours: _Colours, stage: int) -> list[int] | None:
        own = self._stages[stage]
        sizes = Counter(own.values())
        if Counter(colours.values()) != sizes:
            return None
        chosen = next((node for node in own if sizes[own[node]] > 1), None)
        if chosen is None:
            coloured = {colour: node for node, colour in colours.items()}
            nodes = [coloured[own[node]] for node in self._nodes]
            return nodes if self._links_of(nodes) == self._links else None
        if stage + 1 == len(self._stages):
            self._stages.append(self._refined({**own, chosen: stage}))
        for node in colours:
            if colours[node] == own[chosen] and self._retries > 0:
                if found := self._extend(self._refined({**colours, node: stage}), stage + 1):
                    return found
                self._retries -= 1
        return None

    def _first_colours(self, nodes: list[int]) -> _Colours:
        return self._refined({node: node < len(self._state.supply) for node in nodes})

    def _refined(self, colours: _Colours) -> _Colours:
        """Tell nodes apart by their links' rates and far ends. A core switch is its own colour."""
        inflow, outflow = self._state.inflow, self._state.outflow

        def around(arcs: dict[int, int]) -> tuple[tuple[int, int], ...]:
            return tuple(sorted([(colours.get(far, far), rate) for far, rate in arcs.items()]))

        count = 0
        while count < (count := len(set(colours.values()))):
            colours = {
                node: hash((own, around(inflow[node]), around(outflow[node])))
                for node, own in colours.items()
            }
        return colours
