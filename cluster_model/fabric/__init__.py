"""The simulated cluster's clock: how long collectives take on a network, alone or together."""

from cluster_model.fabric._calibration import Calibration
from cluster_model.fabric._calls import Call, Choice
from cluster_model.fabric._fabric import Fabric, Run
from cluster_model.fabric._latency import Latency, Timing
from cluster_model.fabric._network import Ecmp, Unreachable

__all__ = [
    "Calibration",
    "Call",
    "Choice",
    "Ecmp",
    "Fabric",
    "Latency",
    "Run",
    "Timing",
    "Unreachable",
]
