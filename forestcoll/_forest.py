"""The stages in a row: the best rate, switch removal, tree packing and flattening."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from math import gcd

from forestcoll._exact import in_integers
from forestcoll._flow import Cut, Inflow
from forestcoll._group import check_size
from forestcoll._layout import SwitchFabric, switch_fabrics
from forestcoll._optimum import best_rate, whole_rooms
from forestcoll._packing import pack_trees
from forestcoll._routes import Routes
from forestcoll._schedule import Bottleneck, Path, Tree
from forestcoll._search import State
from forestcoll._shallow import flatten
from forestcoll._shortest import shortest_path_trees
from forestcoll._switches import remove_switches
from forestcoll._topology import Link, Node


class Problem:
    """Each root is to send its shard of the buffer to all GPUs.

    There are two GPUs or more, each root reaches them all, and no switch sends more than it gets.
    """

    def __init__(
        self,
        gpus: tuple[Node, ...],
        switches: tuple[Node, ...],
        links: Mapping[Link, Fraction],
        shards: Mapping[Node, Fraction],
    ) -> None:
        self.gpus, self.switches, self.links, self.shards = gpus, switches, links, shards
        self.nodes = gpus + switches
        number = {node: index for index, node in enumerate(self.nodes)}
        rates, self.scale = in_integers(links)
        self.inflow: list[dict[int, int]] = [{} for _ in self.nodes]
        for (source, target), rate in rates.items():
            self.inflow[number[target]][number[source]] = rate
        weights, _ = in_integers(shards)
        self._weights = [weights.get(gpu, 0) for gpu in gpus]

    def with_links(self, links: Mapping[Link, Fraction]) -> Problem:
        return Problem(self.gpus, self.switches, links, self.shards)

    @cached_property
    def _best(self) -> tuple[Fraction, Cut]:
        check_size(self.gpus, self.switches, self.links, symmetric=False)
        return best_rate(self.inflow, self._weights)

    @property
    def algbw(self) -> Fraction:
        """The highest that any trees can reach."""
        return self._best[0] * sum(self._weights) / self.scale

    @property
    def tight_nodes(self) -> list[Node]:
        return [self.nodes[index] for index in sorted(self._best[1])]

    def cut_around(self, nodes: Iterable[Node]) -> Bottleneck:
        inside = dict.fromkeys(nodes)
        return Bottleneck(
            tuple(inside),
            {
                link: rate
                for link, rate in self.links.items()
                if link[1] in inside and link[0] not in inside
            },
            Fraction(1 - sum(self.shards.get(node, 0) for node in inside)),
        )

    def trees(
        self, algbw: Fraction | None = None, *, only_shortest: bool = False
    ) -> Sequence[Tree]:
        """Return trees that reach `algbw`, by default the highest.

        With `only_shortest`, return none unless they can all follow shortest paths.
        """
        rate = (algbw or self.algbw) * self.scale / sum(self._weights)
        # The widest tree of which both a root's rate and every link are whole multiples.
        unit = gcd(
            rate.numerator,
            *(rate.denominator * room for arcs in self.inflow for room in arcs.values()),
        )
        room = [
            {node: rate.denominator * arcs[node] // unit for node in arcs} for arcs in self.inflow
        ]
        supply = [rate.numerator // unit * own for own in self._weights]
        fabrics = switch_fabrics(State.of(room, supply))
        # Narrower trees, where a port could not otherwise serve every group of its fabric.
        finer = max((fabric.fineness(room, supply) for fabric in fabrics), default=1)
        room = [{node: finer * arcs[node] for node in arcs} for arcs in room]
        return self._packed(room, [finer * own for own in supply], fabrics, only_shortest)

    def equal_trees(self, count: int) -> Sequence[Tree]:
        """Return the best trees whose shares are multiples of 1/count. All shards are equal."""
        supply = [count * own for own in self._weights]
        room = whole_rooms(self.inflow, supply, count / self._best[0])
        return self._packed(room, supply, switch_fabrics(State.of(room, supply)), False)

    def _packed(
        self, room: Inflow, supply: list[int], fabrics: list[SwitchFabric], only_shortest: bool
    ) -> Sequence[Tree]:
        """Pack `supply[gpu]` trees at each GPU, into links with `room` for so many trees each."""
        physical, bottleneck = State.of(room, supply), self._best[1]
        physical.learn([bottleneck])
        splits, logical = remove_switches(physical, fabrics)
        batches = shortest_path_trees(logical)
        if not batches:
            if only_shortest:
                return ()
            # The scarce links are usually those into and out of a box or a leaf switch's GPUs.
            gpus = frozenset(range(len(supply)))
            groups = [group for fabric in fabrics for group in fabric.groups]
            boxes = [
                gpus.intersection(near) for near in (bottleneck, *groups, *room[len(supply) :])
            ]
            likely = [cut for box in boxes if 1 < len(box) < len(gpus) for cut in (box, gpus - box)]
            logical.learn(dict.fromkeys(likely))
            batches = flatten(pack_trees(logical), logical.inflow)

        routes = Routes(self.nodes, room, splits)
        copies: Counter[tuple[int, tuple[Path, ...]]] = Counter()
        for batch in sorted(batches, key=lambda batch: batch.root):
            for portion, paths in routes.take(batch.arcs, batch.copies):
                copies[batch.root, paths] += portion
        return tuple(
            Tree(self.nodes[root], Fraction(count, supply[root]), paths)
            for (root, paths), count in copies.items()
        )
