"""Stands in for NVIDIA's Transformer Engine, for torch."""

from _fastci_devices.libraries import VERSIONS
from transformer_engine import common, pytorch

__version__ = VERSIONS["transformer-engine"]
__all__ = ["common", "pytorch"]
