"""A schedule checker and a brute-force bound, which share no logic with the generator."""

from collections import Counter
from fractions import Fraction
from itertools import combinations

import pytest

REDUCTIONS = ("reduce-scatter", "reduce")


def _capacities(links):
    capacity = Counter()
    for source, target, bandwidth in links:
        capacity[source, target] += Fraction(str(bandwidth))
    return capacity


def _play(tree, gpus, reduction):
    """Move symbolic data along the tree's paths in their order, and return the hops needed."""
    held = {gpu: [gpu] if reduction or gpu == tree["root"] else [] for gpu in gpus}
    ready_at = dict.fromkeys(gpus, 0)
    for sender, *_, receiver in tree["paths"]:
        assert held[sender], f"{sender} sends before it has received"
        held[receiver] = held[receiver] + held[sender]
        ready_at[receiver] = max(ready_at[receiver], ready_at[sender] + 1)
    assert len(tree["paths"]) == len(gpus) - 1, "the tree does not span the GPUs"
    if reduction:
        assert Counter(held[tree["root"]]) == Counter(gpus), "the sum is wrong"
    else:
        assert all(data == [tree["root"]] for data in held.values()), "the copies are wrong"
    return max(ready_at.values())


def _links_used(tree, multicast, reduction):
    """List a link for each copy that crosses it. Ways to a multicast switch that agree are one."""
    step = -1 if reduction else 1
    copies = {}
    for number, path in enumerate(tree["paths"]):
        path = tuple(path[::step])
        for end in range(1, len(path)):
            branch = next((at for at in range(end, len(path)) if path[at] in multicast), None)
            copies[path[: branch + 1] if branch else number, end] = path[end - 1 : end + 1][::step]
    return copies.values()


def _phase_load(phase, gpus, forwarders, capacity, multicast):
    """Check the trees, and return the share of the buffer that each link carries."""
    shards = {root: Fraction(shard) for root, shard in phase["shards"]}
    assert sum(shards.values()) == 1
    load, shares, reduction = Counter(), Counter(), phase["collective"] in REDUCTIONS
    for tree in phase["trees"]:
        share = Fraction(tree["share"])
        assert share > 0
        shares[tree["root"]] += share
        share *= shards[tree["root"]]
        for path in tree["paths"]:
            assert set(path[1:-1]) <= forwarders, "a path is relayed by a GPU"
            assert multicast or len(set(path)) == len(path), "a path has a loop"
        for link in _links_used(tree, multicast, reduction):
            assert link in capacity, "a path uses a link that does not exist"
            load[link] += share
    assert shares == dict.fromkeys(shards, 1), "the shares of a root do not sum to 1"
    assert phase["depth"] == max(_play(tree, gpus, reduction) for tree in phase["trees"])
    assert Fraction(phase["algbw"]) == _algbw(load, capacity), "the trees do not deliver the algbw"
    return load


def _algbw(load, capacity):
    return min(capacity[link] / load[link] for link in load)


def _check_bottleneck(phase, gpus, forwarders, capacity, roots):
    reduction, algbw = phase["collective"] in REDUCTIONS, Fraction(phase["algbw"])
    # A cut that allows no more than the trees deliver proves them optimal.
    cut = phase["bottleneck"]
    inside = set(cut["nodes"])
    outside = {*gpus, *forwarders} - inside
    sources, targets = (inside, outside) if reduction else (outside, inside)
    crossing = {(s, t): rate for (s, t), rate in capacity.items() if s in sources and t in targets}
    assert inside & set(gpus)
    assert _capacities(cut["links"]) == crossing
    assert Fraction(cut["bandwidth"]) == sum(crossing.values())
    assert Fraction(cut["share"]) == Fraction(len(set(roots) - inside), len(roots))
    assert sum(crossing.values()) / Fraction(cut["share"]) == algbw, "the cut proves nothing"


@pytest.fixture(scope="session")
def check_schedule():
    """Check a schedule's JSON against a topology's, and return the algbw that its trees deliver."""

    def check(schedule, topology, root=None, optimal=True):
        gpus, capacity = topology["compute"], _capacities(topology["links"])
        roots = gpus if root is None else [root]
        assert schedule["gpus"] == gpus
        phases = schedule.get("phases", [schedule])
        # A baseline's hop may have no way but through another GPU.
        forwarders = {
            *topology["switches"],
            *(() if schedule["algorithm"] == "forestcoll" else gpus),
        }
        multicast = set(schedule["multicast"])
        loads = [_phase_load(phase, gpus, forwarders, capacity, multicast) for phase in phases]
        assert phases[0]["shards"] == phases[-1]["shards"]
        if schedule.get("overlapped"):
            algbw = _algbw(sum(loads, Counter()), capacity)
        else:
            algbw = 1 / sum(1 / _algbw(load, capacity) for load in loads)
            for phase in phases:
                assert phase["shards"] == [[root, f"1/{len(roots)}"] for root in roots]
                if optimal:
                    _check_bottleneck(phase, gpus, forwarders, capacity, roots)
        assert Fraction(schedule["algbw"]) == algbw
        return algbw

    return check


@pytest.fixture(scope="session")
def cut_bound():
    """The least algbw that any cut allows, by trying them all."""

    def bound(topology, collective, root=None):
        gpus, capacity = set(topology["compute"]), _capacities(topology["links"])
        nodes = topology["compute"] + topology["switches"]
        roots = gpus if root is None else {root}
        if collective in REDUCTIONS:
            capacity = {(target, source): rate for (source, target), rate in capacity.items()}
        return min(
            sum(rate for (s, t), rate in capacity.items() if s not in inside and t in inside)
            * Fraction(len(roots), len(roots - inside))
            for size in range(1, len(nodes))
            for inside in map(set, combinations(nodes, size))
            if inside & gpus and roots - inside
        )

    return bound
