"""Who sends how much to whom in one operation, before any path is chosen."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from itertools import chain, groupby, pairwise, product
from math import ceil
from typing import NamedTuple

from cluster_model.fabric._latency import Hops
from cluster_model.fabric._network import Hop, Link, Network, Path
from forestcoll import (
    Algorithm,
    Collective,
    Phase,
    Schedule,
    Topology,
    TopologyError,
    double_binary_tree,
    ring,
    solve,
)

SCHEDULED: Mapping[str, Collective] = {
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "reduce_scatter": "reduce-scatter",
    "broadcast": "broadcast",
    "reduce": "reduce",
}
DIRECT = ("all_to_all", "gather", "scatter", "send_recv")

_MOST_PAIRS = 512**2
# The trees of a larger schedule are much alike, and a sample of them gives its latency.
_MOST_PATHS_WALKED = 20_000


class Traffic(NamedTuple):
    """One phase, in shares of the whole buffer."""

    fixed: Mapping[Link, float]  # on the links that no routing can avoid
    routed: Mapping[Hop, float]
    largest: float  # of a flow between servers or, if there is none, of any


@dataclass(frozen=True, eq=False)
class Plan:
    hops: Hops
    phases: Callable[[], Sequence[tuple[Traffic, int]]]  # in turn, each so many times
    optimum: float | None = None  # the GB/s that ForestColl promises


def scheduled(
    network: Network,
    topology: Topology,
    operation: str,
    gpus: Sequence[Hashable],
    root: Hashable,
    algorithm: Algorithm,
) -> Plan:
    """`topology` is the view of the network that the schedule is generated for."""
    generate: Callable[..., Schedule] = partial(double_binary_tree, topology)
    if algorithm != "tree":
        generator = ring if algorithm == "ring" else solve
        generate = partial(generator, topology, SCHEDULED[operation], root=root)
    if len(gpus) < len(network.gpus):
        generate = partial(generate, gpus=gpus)
    try:
        schedule = generate()
    except TopologyError:
        for source, target in pairwise([*gpus, gpus[0]]):
            network.middles(network.between(source, target))  # raises if the group is split
        schedule = generate(relay=True)

    @cache
    def phases() -> list[tuple[Traffic, int]]:
        parts = [schedule] if schedule.overlapped else schedule.phases
        alike = groupby(part.flows for part in parts)
        return [(_traffic(network, along(flows)), len(list(repeats))) for flows, repeats in alike]

    def along(flows: Mapping[Path, Fraction]) -> Iterator[tuple[Hop, float]]:
        for path, share in flows.items():
            yield network.along(path), share.numerator / share.denominator

    chains = [_longest_chain(network, phase, len(gpus)) for phase in schedule.phases]
    optimum = float(schedule.algbw or 0) if algorithm == "forestcoll" else None
    return Plan(Hops(*map(sum, zip(*chains, strict=True))), phases, optimum)


def direct(network: Network, operation: str, gpus: Sequence[Hashable], root: Hashable) -> Plan:
    senders = [root] if operation in ("scatter", "send_recv") else gpus
    receivers = [root] if operation == "gather" else gpus
    if len(senders) * len(receivers) > _MOST_PAIRS:
        raise TopologyError(f"{operation} is simulated on up to 512 GPUs, not {len(gpus):,}")
    share = 1 if operation == "send_recv" else 1 / len(gpus)
    traffic, chains = {}, set()
    for source, target in product(senders, receivers):
        if source != target:
            traffic[hop := network.between(source, target)] = share
            way = hop.head[:-1] + network.middles(hop)[0] + hop.tail[1:]
            chains.add(_hops_along(network, way))
    return Plan(
        max(chains, key=Hops.weight), cache(lambda: [(_traffic(network, traffic.items()), 1)])
    )


def _traffic(network: Network, flows: Iterable[tuple[Hop, float]]) -> Traffic:
    fixed: dict[Link, float] = defaultdict(float)
    routed: dict[Hop, float] = defaultdict(float)
    server, largest = network.server, (False, 0.0)
    for hop, share in flows:
        head, tail = hop
        for link in chain(pairwise(head), pairwise(tail)):
            fixed[link] += share
        if head[-1] != tail[0]:
            routed[hop] = share = routed[hop] + share
        largest = max(largest, (server[head[0]] != server[tail[-1]], share))
    return Traffic(fixed, routed, largest[1])


def _hops_along(network: Network, path: Path) -> Hops:
    gpus = [node for node in path if node in network.gpus]
    across = sum(network.server[a] != network.server[b] for a, b in pairwise(gpus))
    return Hops(len(gpus) - 1 - across, across)


def _longest_chain(network: Network, phase: Phase, gpus: int) -> Hops:
    hops_along = cache(partial(_hops_along, network))
    longest = start = (0, 0, 0)  # the weight, which orders chains, and their hops
    for tree in phase.trees[:: ceil(len(phase.trees) / max(1, _MOST_PATHS_WALKED // gpus))]:
        reached: dict[Hashable, tuple[int, int, int]] = {}
        for path in tree.paths:
            (weight, local, across), step = reached.get(path[0], start), hops_along(path)
            longer = weight + step.weight(), local + step.local, across + step.network
            reached[path[-1]] = max(longer, reached.get(path[-1], start))
        longest = max(longest, *reached.values())
    return Hops(*longest[1:])
