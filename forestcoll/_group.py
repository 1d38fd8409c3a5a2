"""The part of a topology that a group of GPUs may use, and whether a collective can run on it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal
from fractions import Fraction
from itertools import product
from typing import TYPE_CHECKING, Any, get_args

from forestcoll._exact import in_integers
from forestcoll._schedule import REDUCTIONS, ROOTED, Collective, steps_of
from forestcoll._topology import Link, Node, Topology, TopologyError

if TYPE_CHECKING:
    import networkx

# GPUs, switches and links: in identical boxes, and in one box or a network with no symmetry.
_LIMITS = {True: (16_384, 65_536, 1_048_576), False: (1024, 4096, 65_536)}


def check(topology: Topology) -> None:
    """Raise `TopologyError` unless all GPUs reach each other and every switch is balanced."""
    check_switches(usable_part(topology, "allreduce", None, None, False)[0], "allreduce")


def usable_part(
    topology: Topology | networkx.Graph[Any],
    collective: Collective,
    gpus: Iterable[Node] | None,
    root: Node | None,
    relay: bool,
) -> tuple[Topology, dict[Node, Fraction]]:
    """Check a request, and return the group's topology and each root's share of the buffer."""
    if collective not in get_args(Collective):
        raise ValueError(f"unknown collective {collective!r}: use one of {get_args(Collective)}")
    if not isinstance(topology, Topology):
        topology = Topology.from_networkx(topology)
    if gpus is not None:
        topology = _restricted(topology, gpus, relay)
    roots = _roots(topology, collective, root)
    for towards in (collective == "reduce",) if collective in ROOTED else (False, True):
        _check_reach(topology, roots[0], towards=towards, dropped=gpus is not None and not relay)
    return topology, dict.fromkeys(roots, Fraction(1, len(roots)))


def _roots(topology: Topology, collective: Collective, root: Node | None) -> tuple[Node, ...]:
    if root is None:
        return topology.compute[:1] if collective in ROOTED else topology.compute
    if collective not in ROOTED:
        raise TopologyError(f"{collective} has no root, but {root!r} was given")
    if root not in topology.compute:
        raise TopologyError(f"the root {root!r} is not one of the GPUs that take part")
    return (root,)


def _restricted(topology: Topology, gpus: Iterable[Node], relay: bool) -> Topology:
    """Keep `gpus`. The other GPUs forward as switches do if `relay` is set, or else are dropped."""
    group, known = Counter(gpus), set(topology.compute)
    if not group:
        raise TopologyError("the group has no GPU")
    for gpu, count in group.items():
        if gpu not in known:
            raise TopologyError(f"{gpu!r} is not a GPU of the topology")
        if count > 1:
            raise TopologyError(f"GPU {gpu!r} is in the group {count} times")
    relays = [gpu for gpu in topology.compute if relay and gpu not in group]
    kept = {*group, *topology.switches, *relays}
    links = [(*link, rate) for link, rate in topology.links.items() if kept.issuperset(link)]
    linked = {node for link in links for node in link[:2]}
    return Topology(group, filter(linked.__contains__, [*topology.switches, *relays]), links)


def check_size(
    gpus: Collection[Node], switches: Collection[Node], links: Collection[Link], *, symmetric: bool
) -> None:
    parts = {"GPUs": gpus, "switches": switches, "links": links}
    for (kind, items), limit in zip(parts.items(), _LIMITS[symmetric], strict=True):
        if len(items) > limit:
            raise TopologyError(
                f"{len(items)} {kind} are more than the {limit} that one schedule can use"
                f"{'' if symmetric else ' where the method for identical boxes does not apply'}; "
                f"the first beyond the limit is {list(items)[limit]!r}"
            )


def _check_reach(topology: Topology, root: Node, *, towards: bool, dropped: bool) -> None:
    """Check that the root reaches every GPU or, with `towards`, that every GPU reaches it."""
    onward = defaultdict(list)
    for link in topology.links:
        near, far = reversed(link) if towards else link
        onward[near].append(far)
    reached, queue = {root}, [root]
    for node in queue:
        found = set(onward[node]) - reached
        reached |= found
        queue += found
    for gpu in topology.compute:
        if gpu not in reached:
            source, target = (gpu, root) if towards else (root, gpu)
            hint = "; GPUs outside the group forward data only with `relay`" if dropped else ""
            raise TopologyError(f"GPU {target!r} cannot be reached from GPU {source!r}{hint}")


def check_switches(topology: Topology, collective: Collective) -> None:
    """Refuse a switch that would have to copy data, or add it up, to fill its links."""
    rates, scale = in_integers(topology.links)
    inflow: dict[Node, int] = defaultdict(int)
    outflow: dict[Node, int] = defaultdict(int)
    for (source, target), rate in rates.items():
        outflow[source] += rate
        inflow[target] += rate
    for step, switch in product(steps_of(collective), topology.switches):
        into, out, adds = inflow[switch], outflow[switch], step in REDUCTIONS
        if into > out if adds else into < out:
            more, less, job = ("in", "out", "add") if adds else ("out", "in", "copy")
            raise TopologyError(
                f"switch {switch!r} has more {more}flow than {less}flow "
                f"({decimal(Fraction(into, scale))} GB/s in, {decimal(Fraction(out, scale))} out), "
                f"and switches cannot {job} data; list each direction of a link"
            )


def decimal(value: Fraction) -> str:
    """Round for people to read. Unlike a float, this cannot overflow."""
    return f"{Decimal(value.numerator) / value.denominator:.6g}"
