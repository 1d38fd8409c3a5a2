import json
import math
import random
from fractions import Fraction

import networkx
import pytest

from forestcoll import Topology, TopologyError, solve

from .networks import boxes, dgx1, direct, document, duplex, leaf_spine, random_cycles

ONE_PHASE = ("allgather", "reduce-scatter", "broadcast", "reduce")


def solved(topology, collective="allgather", **options):
    return json.loads(solve(Topology(**topology), collective, **options).to_json())


@pytest.mark.parametrize("collective", ONE_PHASE)
def test_random_graphs_reach_the_brute_force_bound(collective, check_schedule, cut_bound):
    for seed in range(100):
        topology = random_cycles(seed)
        root = topology["compute"][-1] if collective in ("broadcast", "reduce") else None
        algbw = check_schedule(solved(topology, collective, root=root), topology, root)
        assert algbw == cut_bound(topology, collective, root), f"seed {seed}"


def test_unbalanced_gpus_and_surplus_switch_inflow(check_schedule, cut_bound):
    for seed in range(100):
        topology, rng = random_cycles(seed), random.Random(seed)
        for source in rng.sample(topology["compute"], 2):
            others = [node for node in topology["compute"] + topology["switches"] if node != source]
            topology["links"].append([source, rng.choice(others), rng.randint(1, 20)])
        algbw = check_schedule(solved(topology), topology)
        assert algbw == cut_bound(topology, "allgather"), f"seed {seed}"


def test_larger_random_graphs_fill_their_bottleneck(check_schedule):
    for seed in range(20):
        topology = random_cycles(seed, most_gpus=20, most_switches=10)
        assert check_schedule(solved(topology, "allreduce", overlap=False), topology) > 0, (
            f"seed {seed}"
        )


@pytest.mark.parametrize(
    ("topology", "algbw"),
    [
        # Each GPU receives 15 of 16 shards at 300 + 25 GB/s.
        pytest.param(boxes(2), Fraction(325 * 16, 15), id="two boxes"),
        pytest.param(boxes(2, first_nic=10), Fraction(310 * 16, 15), id="two boxes, slow NIC"),
        # Each box receives 7 of 8 parts through its eight NICs.
        pytest.param(boxes(8), Fraction(200 * 8, 7), id="eight boxes"),
        pytest.param(boxes(8, first_nic=12.5), Fraction("187.5") * 8 / 7, id="eight, slow NIC"),
        pytest.param(leaf_spine(4, 4, 25), Fraction(50 * 16, 15), id="leaf-spine, GPU bound"),
        pytest.param(leaf_spine(6, 4, 10), Fraction(20 * 6, 5), id="leaf-spine, uplink bound"),
        pytest.param(direct(networkx.cycle_graph(8)), Fraction(50 * 8, 7), id="ring"),
        pytest.param(direct(networkx.hypercube_graph(5)), Fraction(125 * 32, 31), id="hypercube"),
        pytest.param(
            direct(networkx.grid_2d_graph(6, 6, periodic=True)), Fraction(100 * 36, 35), id="torus"
        ),
    ],
)
def test_allgather_on_familiar_networks(topology, algbw, check_schedule):
    assert check_schedule(solved(topology), topology) == algbw


def test_broadcast_where_every_cut_is_nearly_full(check_schedule):
    torus = direct(networkx.grid_2d_graph(12, 12, periodic=True))
    assert check_schedule(solved(torus, "broadcast"), torus, root=0) == 100


@pytest.mark.parametrize(
    ("topology", "depth"),
    [
        *[(boxes(count), 2) for count in (2, 3, 4, 16)],
        *[(boxes(count, 50, nvlink=450), 3) for count in (2, 3, 4, 5)],
        (boxes(2, first_nic=10), 3),
        (dgx1(), 2),
        (leaf_spine(4, 4, 25), 2),
        # No tree can be shallower than the network's diameter.
        (direct(networkx.cycle_graph(9)), 4),
        (direct(networkx.hypercube_graph(5)), 5),
        (direct(networkx.grid_2d_graph(6, 8, periodic=True)), 3 + 4),
    ],
)
def test_trees_are_shallow(topology, depth):
    assert solve(Topology(**topology)).depth <= depth


@pytest.mark.parametrize(("collective", "depth"), [("allgather", 1), ("broadcast", 2)])
def test_one_switch_needs_no_chain(collective, depth):
    assert solve(Topology(**leaf_spine(1, 8, 1)), collective).depth == depth


@pytest.mark.parametrize(
    ("count", "algbw"), [(1, "400/3"), (2, 160), (3, 150), (4, 160), (5, "500/3"), (6, "1200/7")]
)
def test_a_fixed_number_of_trees_on_a_dgx1(count, algbw, check_schedule):
    schedule = solved(dgx1(), trees_per_root=count)
    assert check_schedule(schedule, dgx1(), optimal=False) == Fraction(algbw)
    assert all(count % Fraction(tree["share"]).denominator == 0 for tree in schedule["trees"])


def test_a_fixed_number_of_trees_is_the_best_that_whole_trees_allow(check_schedule, cut_bound):
    for seed in range(60):
        topology, count = random_cycles(seed), seed % 3 + 1
        if is_duplex := seed % 2:
            topology["links"] = duplex(topology["links"])
        algbw = check_schedule(solved(topology, trees_per_root=count), topology, optimal=False)
        if is_duplex:
            # Were each tree any wider, the links would have room for too few.
            trees = count * len(topology["compute"])
            links = Topology(**topology).links.items()
            rooms = [[*link, math.ceil(rate * trees / algbw) - 1] for link, rate in links]
            assert cut_bound({**topology, "links": rooms}, "allgather") < trees, f"seed {seed}"


@pytest.mark.parametrize("nic", [12.5, 23.98, 1 / 3, 2**70])
def test_awkward_rates_are_exact_and_need_few_trees(nic, check_schedule):
    topology = boxes(2, nic)
    schedule, rate = solved(topology), Fraction(str(nic))
    assert check_schedule(schedule, topology) == min((300 + rate) * 16 / 15, 16 * rate)
    assert len(schedule["trees"]) <= 10 * 16


def test_the_bottleneck_is_the_box_with_the_slow_nic():
    bottleneck = solve(Topology(**boxes(4, first_nic=10))).phases[0].bottleneck
    assert bottleneck.links == {("ib", f"g{index}"): 25 if index else 10 for index in range(8)}
    assert bottleneck.share == Fraction(3, 4)


def test_a_subset_leaves_the_other_gpus_alone(check_schedule):
    topology, group = boxes(2), ["g9", "g0"]
    outsiders = set(topology["compute"]) - set(group)
    usable = document(group, [link for link in topology["links"] if outsiders.isdisjoint(link)])
    assert check_schedule(solved(topology, gpus=group), usable) == 2 * 25


@pytest.mark.parametrize(
    ("uplink", "algbw"), [(75, Fraction(25 * 22, 21)), (15, Fraction(15 * 22, 21))]
)
def test_one_gpu_of_each_box_on_leaves_that_differ(uplink, algbw, check_schedule):
    """Each NVSwitch leads nowhere, and the last leaf has one GPU where the others have three."""
    gpus = range(22)
    cables = [(gpu, f"nvs{gpu}", 300) for gpu in gpus] + [
        (gpu, f"leaf{gpu // 3}", 25) for gpu in gpus
    ]
    cables += [(f"leaf{leaf}", f"s{spine}", uplink / 5) for leaf in range(8) for spine in range(5)]
    topology = document(gpus, duplex(cables))
    assert check_schedule(solved(topology), topology) == algbw


def test_a_subset_may_be_relayed_by_the_other_gpus(check_schedule):
    ring = direct(networkx.cycle_graph(6))
    with pytest.raises(TopologyError, match=r"GPU 3 cannot be reached from GPU 0; .* `relay`"):
        solved(ring, gpus=[0, 3])
    schedule = solved(ring, gpus=[0, 3], relay=True)
    assert check_schedule(schedule, document([0, 3], ring["links"])) == 2 * 50


@pytest.mark.parametrize("collective", [*ONE_PHASE, "allreduce"])
def test_one_gpu_moves_nothing(collective):
    schedule = solve(Topology(["a"], [], []), collective)
    assert (schedule.algbw, schedule.depth) == (None, 0)
    assert all(phase.trees[0].paths == () for phase in schedule.phases)


def test_a_broadcast_needs_no_way_back():
    one_way = Topology("ab", [], [("a", "b", 5)])
    assert solve(one_way, "broadcast", root="a").algbw == 5
    assert solve(one_way, "reduce", root="b").algbw == 5
    with pytest.raises(TopologyError, match="GPU 'a' cannot be reached from GPU 'b'"):
        solve(one_way, "reduce", root="a")


def test_an_undirected_networkx_graph_is_duplex_and_keeps_its_nodes():
    star = networkx.star_graph(3)
    star.nodes[0]["switch"] = True
    networkx.set_edge_attributes(star, 30, "bandwidth")
    schedule = solve(star)
    assert (schedule.gpus, schedule.algbw) == ((1, 2, 3), 45)


def test_parallel_networkx_edges_add_up():
    graph = networkx.MultiDiGraph()
    graph.add_edges_from([("a", "b"), ("a", "b"), ("b", "a")], bandwidth=12.5)
    assert solve(graph, "broadcast", root="a").algbw == 25


def test_a_networkx_edge_without_a_bandwidth_is_named():
    with pytest.raises(TopologyError, match="link 0 -> 1: the bandwidth is None"):
        solve(networkx.path_graph(2))


def test_an_unknown_collective_is_refused():
    with pytest.raises(ValueError, match="unknown collective 'all_gather'"):
        solve(Topology(["a"], [], []), "all_gather")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda schedule: schedule["trees"].pop(), "do not sum to 1"),
        (lambda schedule: schedule["trees"][0]["paths"].pop(), "does not span"),
        (lambda schedule: schedule["trees"][0]["paths"].reverse(), "sends before"),
        (lambda schedule: schedule["trees"][0]["paths"][0].pop(1), "does not exist"),
        (lambda schedule: schedule.update(algbw="1000/1"), "do not deliver"),
    ],
)
def test_the_checker_notices_damage(damage, complaint, check_schedule):
    schedule = solved(boxes(3))
    damage(schedule)
    with pytest.raises(AssertionError, match=complaint):
        check_schedule(schedule, boxes(3))
