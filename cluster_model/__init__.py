"""A simulated GPU cluster: devices that compute real values, and a hub that joins them."""

from cluster_model._cluster import GPU_MODELS, PYTEST_PLUGIN, STALL_TIMEOUT, Cluster
from cluster_model._events import (
    EVERY_STEP_UP_TO,
    Collective,
    DeviceUse,
    Event,
    Fault,
    Finding,
    StandInUse,
)
from cluster_model._findings import is_accepted_at, source_line
from cluster_model._host.platform import DEVICES_PATH, SimulationUnavailable
from cluster_model._libraries import STAND_INS, declared_libraries
from cluster_model._prepare import cache_entry, is_prepared, prepare
from cluster_model._protocol import Accept, Sample

__all__ = [
    "DEVICES_PATH",
    "EVERY_STEP_UP_TO",
    "GPU_MODELS",
    "PYTEST_PLUGIN",
    "STALL_TIMEOUT",
    "STAND_INS",
    "Accept",
    "Cluster",
    "Collective",
    "DeviceUse",
    "Event",
    "Fault",
    "Finding",
    "Sample",
    "SimulationUnavailable",
    "StandInUse",
    "cache_entry",
    "declared_libraries",
    "is_accepted_at",
    "is_prepared",
    "prepare",
    "source_line",
]
