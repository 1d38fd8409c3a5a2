"""NCCL's two algorithms, on the same links and in the same form as an optimal schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from forestcoll._channels import Network, Router
from forestcoll._exact import add_up
from forestcoll._flow import Arc
from forestcoll._group import usable_part
from forestcoll._schedule import (
    REDUCTIONS,
    Collective,
    Flows,
    Forest,
    Path,
    Phase,
    Schedule,
    Tree,
    flows_of,
    idle,
    in_turn,
    overlapping,
    steps_of,
    throughput,
)
from forestcoll._topology import Node, Topology, TopologyError

if TYPE_CHECKING:
    import networkx

_MAX_CHANNELS = 32
# Channels to try beyond the best number so far.
_PATIENCE = 4
# A channel's share of the buffer, and the paths of its hops.
_Channel = tuple[Fraction, tuple[Path, ...]]


def ring(
    topology: Topology | networkx.Graph[Any],
    collective: Collective = "allgather",
    *,
    gpus: Iterable[Node] | None = None,
    root: Node | None = None,
    relay: bool = False,
    channels: int | None = None,
) -> Schedule:
    """Return rings that each enter and leave a box once. The arguments are those of `solve`.

    By default `channels` is the number that gives most throughput: usually one ring per NIC.
    """
    topology, shards = usable_part(topology, collective, gpus, root, relay)
    if len(topology.compute) == 1:
        return idle("ring", collective, topology.compute[0])

    def hops(chains: list[list[int]]) -> list[list[Arc]]:
        # Every other box runs backwards, so that a hop between boxes stays on its rail.
        order = [gpu for box, chain in enumerate(chains) for gpu in chain[:: -1 if box % 2 else 1]]
        return [list(pairwise([*order, order[0]]))]

    if len(shards) == 1:
        try:
            usable_part(topology, "allgather", None, None, relay)
        except TopologyError as error:
            raise TopologyError(f"even the ring of a {collective} must close: {error}") from error
    rings = _tuned(topology, hops, channels)
    steps, roots = steps_of(collective), tuple(shards)
    # Each hop carries all shards but one, in either half of an allreduce.
    carried = 1 - Fraction(1, len(roots))
    flows = add_up((paths, share * carried) for share, paths in rings) if carried else None
    forests = [_Rings(rings, roots, step in REDUCTIONS, flows) for step in steps]
    algbw = throughput(topology.links, forests[0].flows(shards))
    phases = [
        Phase(step, algbw, None, trees, shards) for step, trees in zip(steps, forests, strict=True)
    ]
    return in_turn("ring", collective, topology.compute, phases)


def double_binary_tree(
    topology: Topology | networkx.Graph[Any],
    *,
    gpus: Iterable[Node] | None = None,
    relay: bool = False,
    channels: int | None = None,
) -> Schedule:
    """Return an allreduce by a chain in each box and two binary trees of the boxes, per channel.

    Data flows up each tree and back down as one pipeline. The arguments are those of `ring`.
    """
    topology, _ = usable_part(topology, "allreduce", gpus, None, relay)
    if len(topology.compute) == 1:
        return idle("tree", "allreduce", topology.compute[0])

    def hops(chains: list[list[int]]) -> Iterator[list[Arc]]:
        # A box that forwards in the first tree is a leaf in the second.
        for boxes in (chains, chains[-1:] + chains[:-1] if len(chains) % 2 else chains[::-1]):
            down = [(boxes[parent][0], boxes[child][0]) for parent, child in _binary(len(boxes))]
            down += [hop for chain in chains for hop in pairwise(chain)]
            yield [(child, parent) for parent, child in reversed(down)] + down

    half = len(topology.compute) - 1
    trees = [(paths[half][0], share, paths) for share, paths in _tuned(topology, hops, channels)]
    shards = add_up(([root], share) for root, share, _ in trees)
    phases = []
    for step, part in zip(steps_of("allreduce"), (slice(half), slice(half, None)), strict=True):
        own = tuple(Tree(root, share / shards[root], paths[part]) for root, share, paths in trees)
        algbw = throughput(topology.links, flows_of(own, shards))
        phases.append(Phase(step, algbw, None, own, shards))
    return overlapping("tree", topology.compute, topology.links, phases)


def _binary(count: int) -> list[Arc]:
    """The edges of a binary tree from 0, parents first, in which all odd numbers are leaves."""
    edges = []
    queue = [(0, 1 << (count - 1).bit_length() >> 1)]
    for parent, node in queue if count > 1 else ():
        half = (node & -node) >> 1
        if node < count:
            edges.append((parent, node))
        for child in (node - half, node + half) if half else ():
            queue.append((node if node < count else parent, child))
    return edges


def _tuned(
    topology: Topology,
    hops: Callable[[list[list[int]]], Iterable[list[Arc]]],
    channels: int | None,
) -> list[_Channel]:
    """Add channels while that helps. Each gets data in proportion to its slowest link's share."""
    if channels is not None and not 1 <= channels <= _MAX_CHANNELS:
        raise TopologyError(f"there can be 1 to {_MAX_CHANNELS} channels, not {channels}")
    network = Network(topology)
    nodes = network.nodes
    gates = max(map(len, network.gates))
    step = min(_MAX_CHANNELS, gates * (1 + gates % 2))
    best_rates: list[Fraction] = []
    for count in [channels] if channels else range(step, _MAX_CHANNELS + 1, step):
        router = Router(network)
        routed = [
            [router.route(*hop) for hop in each]
            for chains in network.chains(count)
            for each in hops(chains)
        ]
        rates = [
            topology.links[nodes[source], nodes[target]] / sharers
            for source, target, sharers in router.narrowest(routed)
        ]
        if sum(rates) > sum(best_rates):
            best_rates, best, enough = rates, routed, count + _PATIENCE
        if sum(rates) >= network.ceiling or count >= enough:
            break

    @cache
    def named(route: tuple[int, ...]) -> Path:
        return tuple([nodes[index] for index in route])

    total = sum(best_rates)
    return [
        (rate / total, tuple(map(named, routes)))
        for rate, routes in zip(best_rates, best, strict=True)
    ]


@dataclass(frozen=True)
class _Rings(Forest):
    """For each root and ring, the chain that starts at the root or, in a reduction, ends there."""

    rings: Sequence[_Channel]
    roots: Sequence[Node]
    reduction: bool
    known_flows: Flows | None

    def __len__(self) -> int:
        return len(self.roots) * len(self.rings)

    def tree(self, index: int) -> Tree:
        root = self.roots[index // len(self.rings)]
        share, paths = self.rings[index % len(self.rings)]
        unused = [self._spared(path) for path in paths].index(root)
        return Tree(root, share, paths[unused + 1 :] + paths[:unused])

    @property
    def depth(self) -> int:
        return len(self.rings[0][1]) - 1

    def flows(self, shards: Mapping[Node, Fraction]) -> Flows:
        return self.known_flows or flows_of(self, shards)

    def _spared(self, path: Path) -> Node:
        """The root whose data does not take this path."""
        return path[0 if self.reduction else -1]
