"""The simulated cluster's clock: how long collectives take on a network, alone or together."""

from cluster_model.fabric._calls import Call
from cluster_model.fabric._fabric import Fabric, Run
from cluster_model.fabric._latency import Protocol, Timing
from cluster_model.fabric._network import Ecmp, Unreachable

__all__ = ["Call", "Ecmp", "Fabric", "Protocol", "Run", "Timing", "Unreachable"]
