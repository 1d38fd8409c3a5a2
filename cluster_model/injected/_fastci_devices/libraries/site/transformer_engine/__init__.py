"""Stands in for NVIDIA's Transformer Engine, for torch."""

from transformer_engine import common, pytorch

from _fastci_devices.libraries import VERSIONS

__version__ = VERSIONS["transformer-engine"]
__all__ = ["common", "pytorch"]
