"""The optimality search: the best rate that any schedule can reach, and the cut that sets it."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise

from forestcoll._flow import Cut, Inflow, capacity_into, reduce_arc, violated_cuts


def best_rate(inflow: Inflow, shards: Sequence[int]) -> tuple[Fraction, Cut]:
    """Return the highest rate per shard at which every GPU can receive every other's `shards`.

    It is the least, over the sets that hold a GPU, of the capacity entering the set divided by the
    shards outside it. Newton's method finds it exactly: the rate is always that of some cut, so an
    upper bound, and each cut that it violates lowers it. One or two sweeps are usual.
    """
    total = sum(shards)

    def rate_of(cut: Cut) -> Fraction:
        inside = sum(shards[node] for node in cut if node < len(shards))
        return Fraction(capacity_into(inflow, cut), total - inside)

    cuts = [frozenset([gpu]) for gpu, own in enumerate(shards) if own < total]
    while cuts:
        bottleneck = min(cuts, key=rate_of)
        rate = rate_of(bottleneck)
        scaled = [{node: room * rate.denominator for node, room in arcs.items()} for arcs in inflow]
        cuts = violated_cuts(scaled, [own * rate.numerator for own in shards])
    return rate, bottleneck


def whole_rooms(inflow: Inflow, supply: Sequence[int], density: Fraction) -> Inflow:
    """Return each link's room for whole trees, where these are as wide as can be.

    A link has room for its rate times `density`, rounded down. From the lower bound that is given,
    the density rises to the next value at which a link into a violated cut gains a tree.
    """

    def room(rate: int) -> int:
        return rate * density.numerator // density.denominator

    def raised(rates: Iterable[int]) -> Fraction:
        return min(Fraction(room(rate) + 1, rate) for rate in set(rates))

    while True:
        rooms = [{node: room(arcs[node]) for node in arcs if room(arcs[node])} for arcs in inflow]
        cuts = violated_cuts(rooms, supply)
        for cut in cuts:
            rates = [rate for node in cut for near, rate in inflow[node].items() if near not in cut]
            outside = sum(own for gpu, own in enumerate(supply) if gpu not in cut)
            while sum(map(room, rates)) < outside:
                density = raised(rates)
        if not cuts:
            # Rounding one-way links can leave a switch that sends more than it gets.
            if not trim_switches(rooms, len(supply)) or not violated_cuts(rooms, supply):
                return rooms
            density = raised(rate for arcs in inflow for rate in arcs.values())


def short_switches(inflow: Inflow, gpu_count: int) -> list[int]:
    """Those that send more than they get."""
    return [node for node, left in enumerate(_surpluses(inflow)) if left < 0 and node >= gpu_count]


def _surpluses(inflow: Inflow) -> list[int]:
    surplus = [sum(arcs.values()) for arcs in inflow]
    for arcs in inflow:
        for source, room in arcs.items():
            surplus[source] -= room
    return surplus


def trim_switches(inflow: Inflow, gpu_count: int) -> bool:
    """Narrow each switch's widest ways out until none sends more than it gets; say if any was."""
    trimmed = False
    while short := short_switches(inflow, gpu_count):
        # Follow arcs to a node that can bear the loss. One exists, as all surpluses sum to 0.
        surplus = _surpluses(inflow)
        ways = {short[0]: [short[0]]}
        queue = short[:1]
        for node in queue:
            if node < gpu_count or surplus[node] > 0:
                break
            onward = [far for far, arcs in enumerate(inflow) if node in arcs and far not in ways]
            queue += sorted(onward, key=lambda far: -inflow[far][node])
            ways |= {far: [*ways[node], far] for far in onward}
        for source, target in pairwise(ways[node]):
            reduce_arc(inflow[target], source, 1)
        trimmed = True
    return trimmed
