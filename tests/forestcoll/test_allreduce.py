import json
from fractions import Fraction
from itertools import product

import numpy
import pytest
from scipy.optimize import linprog

from forestcoll import Topology, TopologyError, solve

from .networks import boxes, document, leaf_spine, random_cycles


def solved(topology, collective="allreduce", **options):
    return json.loads(solve(Topology(**topology), collective, **options).to_json())


def best_by_flows(topology):
    """The paper's programme, with a flow for each GPU and half where the solver has cuts."""
    gpus, links = topology["compute"], topology["links"]
    nodes, halves = gpus + topology["switches"], (1, -1)
    names = [*gpus, *product(halves, [None, *gpus], range(len(links)))]

    def row(terms):
        return [terms.get(name, 0) for name in names]

    def inflow(half, owner, node):
        ends = enumerate(links)
        return {(half, owner, at): half * ((b == node) - (a == node)) for at, (a, b, _) in ends}

    limits = [
        (row({(1, None, at): 1, (-1, None, at): 1}), link[2]) for at, link in enumerate(links)
    ]
    limits += [
        (row({(half, gpu, at): 1, (half, None, at): -1}), 0)
        for half, gpu, at in product(halves, gpus, range(len(links)))
    ]
    balances = [row(inflow(half, None, node)) for half in halves for node in topology["switches"]]
    balances += [
        row({**inflow(half, gpu, node), node: 1})
        for half, gpu, node in product(halves, gpus, nodes)
        if node != gpu
    ]
    objective = row(dict.fromkeys(gpus, -1))
    return -linprog(objective, *zip(*limits, strict=True), balances, numpy.zeros(len(balances))).fun


def test_random_graphs_reach_an_independent_programme(check_schedule):
    overlapped = 0
    for seed in range(30):
        topology = random_cycles(seed, most_gpus=5)
        schedule = solved(topology)
        algbw = check_schedule(schedule, topology)
        assert algbw == pytest.approx(best_by_flows(topology), rel=1e-5), f"seed {seed}"
        if schedule["overlapped"]:
            overlapped += 1
            rates = Topology(**topology).links
            worth = sum(rates[a, b] * Fraction(price) for a, b, price in schedule["prices"])
            assert worth == pytest.approx(algbw, rel=1e-5)
    assert overlapped > 10


def test_without_overlap_it_is_a_reduce_scatter_then_an_allgather(check_schedule):
    # a -> b is the slower way, and either half must use it.
    topology = document("ab", [["a", "b", 2], ["b", "a", 6]])
    schedule = solved(topology, overlap=False)
    assert [phase["collective"] for phase in schedule["phases"]] == ["reduce-scatter", "allgather"]
    assert check_schedule(schedule, topology) == 2


@pytest.mark.parametrize("nic", [10, 23.98])
def test_a_slow_nic_costs_only_its_own_bandwidth(nic, check_schedule):
    topology = boxes(2, first_nic=nic)
    # Each byte enters 2 * 15 GPUs.
    assert check_schedule(solved(topology), topology) == (16 * 325 - 25 + Fraction(str(nic))) / 30


@pytest.mark.parametrize(
    ("topology", "multicast", "algbw"),
    [
        # Each GPU sends the buffer once and receives it once.
        (leaf_spine(1, 8, 1), ["leaf0"], 50),
        # So does each box, where the network adds too.
        (boxes(2), ["nvs0", "nvs1"], 200),
        (boxes(3), ["nvs0", "nvs1", "nvs2", "ib"], 200),
    ],
)
def test_switches_that_add_and_copy(topology, multicast, algbw, check_schedule):
    assert check_schedule(solved(topology, multicast=multicast), topology) == algbw


@pytest.mark.parametrize("collective", ["allgather", "reduce-scatter", "allreduce"])
def test_multicast_never_slows_a_random_graph(collective, check_schedule):
    for seed in range(15):
        topology = random_cycles(seed)
        schedule = solved(topology, collective, multicast=topology["switches"][:2])
        plain = solve(Topology(**topology), collective).algbw
        assert check_schedule(schedule, topology) >= plain * (1 - 1e-5), f"seed {seed}"


def test_a_multicast_allgather_sends_each_shard_once():
    schedule = solve(Topology(**leaf_spine(1, 4, 1)), multicast=["leaf0"])
    assert sum(share for path, share in schedule.flows.items() if path[0] == "g0") == Fraction(1, 4)
    with pytest.raises(TopologyError, match="'g0' cannot multicast: it is not a switch"):
        solve(Topology(**leaf_spine(1, 4, 1)), multicast=["g0"])
