"""A simulated GPU cluster: devices that compute real values, and a hub that joins them."""

from cluster_model._cluster import GPU_MODELS, PYTEST_PLUGIN, STALL_TIMEOUT, Cluster
from cluster_model._events import Collective, DeviceUse, Event, Fault
from cluster_model._host.platform import DEVICES_PATH, SimulationUnavailable
from cluster_model._prepare import cache_entry, prepare

__all__ = [
    "DEVICES_PATH",
    "GPU_MODELS",
    "PYTEST_PLUGIN",
    "STALL_TIMEOUT",
    "Cluster",
    "Collective",
    "DeviceUse",
    "Event",
    "Fault",
    "SimulationUnavailable",
    "cache_entry",
    "prepare",
]
