"""Topologies of real machines, at nominal rates. A GPU's global index is its place in `compute`.

A node's name starts with its server's: GPU 3 of the second server is `b1.g3`.
"""

from cluster_model.topology._design import Design, Network
from cluster_model.topology._load import PRESETS, design_of, load
from forestcoll import Topology

__all__ = ["PRESETS", "Design", "Network", "design_of", "dgx_a100", "load"]


def dgx_a100(boxes: int) -> Topology:
    """Return servers of eight A100s, each GPU with a NIC on one non-blocking switch."""
    return Design(server="dgx-a100", servers=boxes).build()
