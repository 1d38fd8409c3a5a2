"""Stands in for NVIDIA's apex, as built with its CUDA extensions."""

from apex import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
