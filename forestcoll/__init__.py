"""Throughput-optimal collective schedules for any network of GPUs and switches.

The method is ForestColl's (Zhao et al., arXiv:2402.06787), in exact arithmetic.
"""

from forestcoll._baselines import double_binary_tree, ring
from forestcoll._group import check
from forestcoll._msccl import LimitError, Runtime, to_msccl
from forestcoll._picture import to_svg
from forestcoll._schedule import Algorithm, Bottleneck, Collective, Phase, Schedule, Tree
from forestcoll._solve import solve
from forestcoll._topology import Topology, TopologyError

__all__ = [
    "Algorithm",
    "Bottleneck",
    "Collective",
    "LimitError",
    "Phase",
    "Runtime",
    "Schedule",
    "Topology",
    "TopologyError",
    "Tree",
    "check",
    "double_binary_tree",
    "ring",
    "solve",
    "to_msccl",
    "to_svg",
]
