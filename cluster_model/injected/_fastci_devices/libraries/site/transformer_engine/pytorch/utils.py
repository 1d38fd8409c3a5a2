"""Helpers that frameworks import."""

from __future__ import annotations

from typing import Any

import torch

from _fastci_devices import torch_private


def make_weak_ref(value: Any) -> Any:
    """The real one lets a graph's pool use the memory again. Here it is kept."""
    return torch_private.map_tensors(torch.Tensor.detach, value)


def get_device_compute_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def is_bf16_compatible() -> bool:
    return get_device_compute_capability() >= (8, 0)
