"""Transformer Engine's attention and rotary embedding."""

from transformer_engine.pytorch.attention.dot_product import DotProductAttention
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding

__all__ = ["DotProductAttention", "RotaryPositionEmbedding"]
