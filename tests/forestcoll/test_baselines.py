import json
from fractions import Fraction
from typing import get_args

import networkx
import pytest

from forestcoll import Collective, Topology, TopologyError, double_binary_tree, ring, solve

from .networks import boxes, dgx1, direct, leaf_spine, rails, random_cycles


@pytest.fixture
def delivered(check_schedule):
    def check(schedule, topology, root=None):
        for phase in schedule.phases:
            flows = dict.fromkeys(phase.flows, 0)
            for tree in phase.trees:
                for path in tree.paths:
                    flows[path] += tree.share * phase.shards[tree.root]
            assert flows == phase.flows
        return check_schedule(json.loads(schedule.to_json()), topology, root, optimal=False)

    return check


@pytest.mark.parametrize(
    ("topology", "total"),
    [
        pytest.param(boxes(1), 300, id="one box leaves its NICs alone"),
        pytest.param(boxes(2), 8 * 25, id="a ring per NIC"),
        pytest.param(boxes(2, first_nic=10), 6 * 25 + 2 * 10, id="a slow NIC gets less data"),
        pytest.param(rails(3), 8 * 25, id="rails with no spine"),
        pytest.param(leaf_spine(4, 4, 10), 2 * 10, id="both spines"),
        pytest.param(dgx1(), 6 * 25, id="every NVLink of a DGX-1"),
        pytest.param(direct(networkx.hypercube_graph(4)), 4 * 25, id="hypercube"),
    ],
)
def test_rings_fill_the_links_that_rings_can(topology, total, delivered):
    count = len(topology["compute"])
    schedule = ring(Topology(**topology))
    assert delivered(schedule, topology) == Fraction(total * count, count - 1)
    assert schedule.depth == count - 1


@pytest.mark.parametrize("collective", get_args(Collective))
def test_rings_are_valid_and_never_beat_the_optimum(collective, delivered):
    for seed in range(6):
        topology = random_cycles(seed, most_gpus=4)
        root = topology["compute"][-1] if collective in ("broadcast", "reduce") else None
        schedules = [make(Topology(**topology), collective, root=root) for make in (ring, solve)]
        assert delivered(schedules[0], topology, root) <= schedules[1].algbw


@pytest.mark.parametrize("count", range(2, 12))
def test_binary_trees_send_at_most_twice_the_buffer_through_a_port(count, delivered):
    topology = leaf_spine(1, count, 1)
    schedule = double_binary_tree(Topology(**topology), channels=1)
    assert delivered(schedule, topology) >= 50 / 2
    assert schedule.depth <= 2 * (count - 1).bit_length()


def test_binary_trees_use_every_nic(delivered):
    schedule = double_binary_tree(Topology(**boxes(8)))
    assert (delivered(schedule, boxes(8)), schedule.depth) == (8 * 25 / 2, 2 * (7 + 3))


def test_a_subset_and_a_given_number_of_channels():
    topology = Topology(**boxes(3))
    schedule = ring(topology, "allreduce", gpus=["g0", "g8"])
    assert (schedule.algbw, schedule.depth) == (25, 2)
    assert schedule.flows == {("g0", "ib", "g8"): 1, ("g8", "ib", "g0"): 1}
    assert ring(topology, "broadcast", channels=3).algbw == 3 * 25
    assert double_binary_tree(topology, gpus=["g0"]).algbw is None
    with pytest.raises(TopologyError, match="1 to 32 channels, not 0"):
        ring(topology, channels=0)
