"""A greedy schedule generator to compare with, after MultiTree (Huang et al., ISCA 2021).

There is one tree for each root. In each step the trees take turns to add a GPU by a shortest path
of free links, from a GPU that they held when the step began. The original's links are all alike.
Here a link counts as so many of the slowest as fit in it.
"""

from collections import Counter, defaultdict
from itertools import pairwise


def allgather_algbw(topology):
    """What the busiest link allows. Steps are taken to overlap fully, which favours the trees."""
    gpus, unit = topology.compute, min(topology.links.values())
    trees, shards = [[root] for root in gpus], Counter()
    while growing := [(tree, list(tree)) for tree in trees if len(tree) < len(gpus)]:
        free = defaultdict(dict)
        for (source, target), rate in topology.links.items():
            free[source][target] = rate // unit
        for tree, senders in growing:
            if path := _nearest(free, senders, set(gpus).difference(tree), topology.switches):
                tree.append(path[-1])
                shards.update(pairwise(path))
                for source, target in pairwise(path):
                    free[source][target] -= 1
                growing.append((tree, senders))
    return len(gpus) * min(topology.links[link] / count for link, count in shards.items())


def _nearest(free, senders, wanted, switches):
    """Among paths of one length, the earliest sender's and then the one with most room."""
    paths, unseen = [(sender,) for sender in senders], set(switches)
    for path in paths:
        for node, room in sorted(free[path[-1]].items(), key=lambda link: -link[1]):
            if room and node in wanted:
                return (*path, node)
            if room and node in unseen:
                unseen.remove(node)
                paths.append((*path, node))
    return None
