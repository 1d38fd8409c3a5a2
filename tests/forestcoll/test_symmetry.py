import json
import pickle
import random
from collections import Counter
from fractions import Fraction

import pytest

from forestcoll import Topology, TopologyError, solve

from .networks import boxes, document, duplex, random_cycles


def copies(box, count, seed):
    """Copies of any box, with random ports on one or two core switches."""
    rng = random.Random(seed)
    nodes = box["compute"] + box["switches"]
    ports = [(node, rng.choice(["x", "y"]), rng.randint(1, 9)) for node in rng.sample(nodes, 2)]
    links = []
    for index in range(count):
        links += [[f"{index}.{a}", f"{index}.{b}", rate] for a, b, rate in box["links"]]
        links += duplex((f"{index}.{node}", core, rate) for node, core, rate in ports)
        if seed % 2:
            # A cycle that goes one way, through the box and the core.
            near, far = (f"{index}.{node}" for node, _, _ in ports)
            links += [[near, far, 3], [far, "x", 3], ["x", near, 3]]
    return document([f"{index}.{gpu}" for index in range(count) for gpu in box["compute"]], links)


def pods(count, spines):
    """Pods of four boxes, with a leaf switch for each rail."""
    gpus = range(32 * count)
    cables = [(gpu, f"nvs{gpu // 8}", 300) for gpu in gpus]
    cables += [(gpu, f"leaf{gpu // 32}.{gpu % 8}", 25) for gpu in gpus]
    leaves = sorted({cable[1] for cable in cables[len(gpus) :]})
    cables += [(leaf, f"spine{spine}", 10) for leaf in leaves for spine in range(spines)]
    return document(gpus, duplex(cables))


def short_leaf(count, uplink):
    """Boxes on leaves of 20 ports, the last of which is not full, under four spines."""
    gpus = range(8 * count)
    cables = [(gpu, f"nvs{gpu // 8}", 300) for gpu in gpus]
    cables += [(gpu, f"leaf{gpu // 20}", 25) for gpu in gpus]
    cables += [
        (f"leaf{gpu // 20}", f"spine{spine}", uplink) for gpu in gpus[::20] for spine in range(4)
    ]
    return document(gpus, duplex(cables))


def shuffled(topology):
    rng = random.Random(0)
    return {part: rng.sample(items, len(items)) for part, items in topology.items()}


@pytest.mark.parametrize("collective", ["allgather", "reduce-scatter"])
def test_copies_of_random_boxes_fill_their_bottleneck(collective, check_schedule):
    for seed in range(40):
        topology = shuffled(copies(random_cycles(seed, most_gpus=4), 2 + seed % 3, seed))
        schedule = json.loads(solve(Topology(**topology), collective).to_json())
        assert check_schedule(schedule, topology) > 0, f"seed {seed}"


def test_pods_of_boxes(check_schedule):
    topology = pods(2, spines=2)
    assert check_schedule(json.loads(solve(Topology(**topology)).to_json()), topology) == Fraction(
        200 * 8, 7
    )


@pytest.mark.parametrize(("count", "uplink"), [(17, 125), (17, 90), (6, 100)])
def test_boxes_on_leaves_that_differ(count, uplink, check_schedule):
    topology = short_leaf(count, uplink)
    schedule = solve(Topology(**topology))
    assert check_schedule(json.loads(schedule.to_json()), topology) == Fraction(
        200 * count, count - 1
    )
    flows = Counter()
    for tree in schedule.phases[0].trees:
        flows.update(dict.fromkeys(tree.paths, tree.share / (8 * count)))
    assert schedule.flows == flows


def test_boxes_that_are_alike_only_once_their_switches_are_merged(check_schedule):
    topology = short_leaf(5, 125)
    links = [link for link in topology["links"] if {*link[:2]} != {39, "nvs4"}]
    links += duplex([(39, "extra", 300), ("extra", "nvs4", 300)])
    topology = document(topology["compute"], links)
    assert check_schedule(json.loads(solve(Topology(**topology)).to_json()), topology) == 250


@pytest.mark.parametrize(
    ("topology", "algbw", "depth"),
    [
        (boxes(130), Fraction(200 * 130, 129), 2),
        (pods(33, 2), Fraction(160 * 33, 32), 3),
        (short_leaf(130, 125), Fraction(200 * 130, 129), 4),
    ],
)
def test_more_gpus_than_the_general_method_takes_in_any_order(topology, algbw, depth):
    schedule = pickle.loads(pickle.dumps(solve(Topology(**shuffled(topology)))))
    assert schedule.algbw == algbw
    assert schedule.depth <= depth
    last = schedule.phases[0].trees[-1]
    assert sorted([last.root, *(path[-1] for path in last.paths)]) == sorted(topology["compute"])


def test_one_slow_link_breaks_the_symmetry():
    with pytest.raises(TopologyError, match=r"1040 GPUs are more than the 1024 .* identical boxes"):
        solve(Topology(**boxes(130, first_nic=24)))
