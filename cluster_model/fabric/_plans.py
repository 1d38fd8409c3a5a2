"""Who sends how much to whom in one operation, before any path is chosen."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise, product
from typing import Literal

from cluster_model.fabric._latency import Hops
from cluster_model.fabric._network import Hop, Network, Path
from forestcoll import (
    Collective,
    Phase,
    Schedule,
    TopologyError,
    double_binary_tree,
    ring,
    solve,
)

Algorithm = Literal["forestcoll", "ring", "tree"]
Traffic = Mapping[Hop, float]  # shares of the whole buffer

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
_MOST_PATHS_WALKED = 100_000


@dataclass(frozen=True, eq=False)
class Plan:
    hops: Hops
    phases: Callable[[], Sequence[Traffic]]  # which run in turn
    optimum: float | None = None  # GB/s of a schedule whose own paths cannot be bettered


def scheduled(
    network: Network, operation: str, gpus: Sequence[Hashable], root: Hashable, algorithm: Algorithm
) -> Plan:
    generate: Callable[..., Schedule] = partial(double_binary_tree, network.topology, gpus=gpus)
    if algorithm != "tree":
        generator = ring if algorithm == "ring" else solve
        generate = partial(generator, network.topology, SCHEDULED[operation], gpus=gpus, root=root)
    try:
        schedule = generate()
    except TopologyError:
        for source, target in pairwise([*gpus, gpus[0]]):
            network.middles(network.between(source, target))  # raises if the group is split
        schedule = generate(relay=True)

    @cache
    def phases() -> list[Traffic]:
        along = cache(network.along)
        parts = [schedule] if schedule.overlapped else schedule.phases
        return [_total((along(p), float(s)) for p, s in part.flows.items()) for part in parts]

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
    return Plan(max(chains, key=Hops.weight), lambda: [traffic])


def _total(shares: Iterable[tuple[Hop, float]]) -> Traffic:
    traffic: dict[Hop, float] = defaultdict(float)
    for hop, share in shares:
        traffic[hop] += share
    return traffic


def _hops_along(network: Network, path: Path) -> Hops:
    gpus = [node for node in path if node in network.gpus]
    across = sum(network.server[a] != network.server[b] for a, b in pairwise(gpus))
    return Hops(len(gpus) - 1 - across, across)


def _longest_chain(network: Network, phase: Phase, gpus: int) -> Hops:
    hops_along = cache(partial(_hops_along, network))
    longest = start = Hops(0, 0)
    for tree in phase.trees[:: 1 + len(phase.trees) * gpus // _MOST_PATHS_WALKED]:
        reached: dict[Hashable, Hops] = {}
        for path in tree.paths:
            before, step = reached.get(path[0], start), hops_along(path)
            chain = Hops(before.local + step.local, before.network + step.network)
            reached[path[-1]] = max(chain, reached.get(path[-1], start), key=Hops.weight)
        longest = max(longest, *reached.values(), key=Hops.weight)
    return longest
