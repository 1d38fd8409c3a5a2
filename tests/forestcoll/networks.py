"""Topologies for tests, as their JSON."""

import random
from itertools import pairwise

import networkx


def duplex(cables):
    return [link for a, b, rate in cables for link in ([a, b, rate], [b, a, rate])]


def document(gpus, links):
    switches = sorted({node for link in links for node in link[:2]} - set(gpus))
    return {"compute": list(gpus), "switches": switches, "links": links}


def boxes(count, nic=25, first_nic=None, nvlink=300):
    gpus = [f"g{index}" for index in range(8 * count)]
    cables = [(gpu, f"nvs{index // 8}", nvlink) for index, gpu in enumerate(gpus)]
    cables += [(gpus[0], "ib", first_nic or nic), *[(gpu, "ib", nic) for gpu in gpus[1:]]]
    return document(gpus, duplex(cables))


def leaf_spine(leaves, per_leaf, uplink):
    gpus = [f"g{index}" for index in range(leaves * per_leaf)]
    cables = [(gpu, f"leaf{index // per_leaf}", 50) for index, gpu in enumerate(gpus)]
    cables += [(f"leaf{leaf}", spine, uplink) for leaf in range(leaves) for spine in ("s0", "s1")]
    return document(gpus, duplex(cables))


def direct(graph):
    graph = networkx.convert_node_labels_to_integers(graph)
    return document(list(graph), duplex((a, b, 25) for a, b in graph.edges))


def random_cycles(seed, most_gpus=6, most_switches=3):
    """One-way cycles balance every switch; the first passes through every node."""
    rng = random.Random(seed)
    gpus = [f"g{index}" for index in range(rng.randint(2, most_gpus))]
    nodes = gpus + [f"s{index}" for index in range(rng.randint(0, most_switches))]
    links = []
    for cycle in range(rng.randint(1, len(nodes))):
        stops = rng.sample(nodes, rng.randint(2, len(nodes)) if cycle else len(nodes))
        rate = round(rng.uniform(1, 13), rng.choice([0, 0, 2]))
        links += [[source, target, rate] for source, target in pairwise([*stops, stops[0]])]
    return document(gpus, links)


def rails(count):
    """Boxes whose GPUs of one index share a switch, with no spine."""
    gpus = list(range(8 * count))
    cables = [(gpu, f"nvs{gpu // 8}", 300) for gpu in gpus]
    return document(gpus, duplex(cables + [(gpu, f"rail{gpu % 8}", 25) for gpu in gpus]))


def dgx1():
    double = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)]
    single = [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)]
    return document(range(8), duplex((*pair, 25) for pair in 2 * double + single))
