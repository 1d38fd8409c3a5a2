"""Throughput-optimal collective schedules for any network of GPUs and switches.

The method is ForestColl's (Zhao et al., arXiv:2402.06787), in exact arithmetic.
"""

from forestcoll._baselines import double_binary_tree, ring
from forestcoll._schedule import Bottleneck, Collective, Phase, Schedule, Tree
from forestcoll._solve import solve
from forestcoll._topology import Topology, TopologyError

__all__ = [
    "Bottleneck",
    "Collective",
    "Phase",
    "Schedule",
    "Topology",
    "TopologyError",
    "Tree",
    "double_binary_tree",
    "ring",
    "solve",
]
