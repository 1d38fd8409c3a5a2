"""Each collective in terms of out-trees."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any

from forestcoll._forest import optimal_out_trees
from forestcoll._group import check_size, check_switches, usable_part
from forestcoll._schedule import (
    REDUCTIONS,
    Bottleneck,
    Collective,
    Path,
    Phase,
    Schedule,
    Tree,
    idle,
    in_turn,
    steps_of,
)
from forestcoll._topology import Node, Topology

if TYPE_CHECKING:
    import networkx


def solve(
    topology: Topology | networkx.Graph[Any],
    collective: Collective = "allgather",
    *,
    gpus: Iterable[Node] | None = None,
    root: Node | None = None,
    relay: bool = False,
) -> Schedule:
    """Return the schedule of highest throughput; for allreduce, that of each of its two halves.

    `gpus` is the group that takes part, by default all. GPUs outside it are left alone, unless
    `relay` lets them forward as switches do. `root` is that of a broadcast or reduce, by default
    the group's first GPU. Raises `TopologyError`, naming the node or link at fault.
    """
    topology, shards = usable_part(topology, collective, gpus, root, relay)
    if len(topology.compute) == 1:
        return idle("forestcoll", collective, topology.compute[0])
    check_size(topology)
    for step in steps_of(collective):
        check_switches(topology, reduction=step in REDUCTIONS)
    return in_turn(
        "forestcoll", collective, topology.compute, _phases(topology, steps_of(collective), shards)
    )


def _phases(
    topology: Topology, steps: Iterable[Collective], shards: dict[Node, Fraction]
) -> tuple[Phase, ...]:
    """A reduction is the out-trees of the transposed graph, run backwards."""
    transposed = {(target, source): rate for (source, target), rate in topology.links.items()}

    @cache
    def out_trees(transpose: bool) -> tuple[list[Tree], Bottleneck]:
        links = transposed if transpose else topology.links
        return optimal_out_trees(topology.compute, topology.switches, links, shards)

    phases = []
    for step in steps:
        # Where every link is duplex, the halves of an allreduce share one solution.
        trees, cut = out_trees(step in REDUCTIONS and transposed != topology.links)
        if step in REDUCTIONS:
            trees, cut = _backwards(trees, cut)
        phases.append(Phase(step, cut.bandwidth / cut.share, cut, tuple(trees), shards))
    return tuple(phases)


def _backwards(trees: list[Tree], cut: Bottleneck) -> tuple[list[Tree], Bottleneck]:
    # Cached so that trees go on sharing their paths, which is most of a schedule's memory.
    @cache
    def reverse(path: Path) -> Path:
        return path[::-1]

    links = {(target, source): rate for (source, target), rate in cut.links.items()}
    return (
        [Tree(tree.root, tree.share, tuple(map(reverse, tree.paths[::-1]))) for tree in trees],
        Bottleneck(cut.nodes, links, cut.share),
    )
