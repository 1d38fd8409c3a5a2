"""Transformer Engine's layers."""

from transformer_engine.pytorch.module.linear import (
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
)
from transformer_engine.pytorch.module.norms import LayerNorm, RMSNorm

__all__ = ["GroupedLinear", "LayerNorm", "LayerNormLinear", "LayerNormMLP", "Linear", "RMSNorm"]
