"""CUDA graphs of layers, as far as torch's own can make them."""

from __future__ import annotations

from typing import Any

import torch

from _fastci_devices.libraries import use

_is_capturing = False


def set_capture_start() -> None:
    global _is_capturing
    _is_capturing = True


def set_capture_end() -> None:
    global _is_capturing
    _is_capturing = False


def is_graph_capturing() -> bool:
    return _is_capturing


def save_fp8_tensors(*_: object) -> list[Any]:
    """Scales are computed afresh, so a warm-up leaves no trace in them."""
    return []


def restore_fp8_tensors(*_: object) -> None:
    return None


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
    **others: object,
) -> Any:
    use.refuse("make_graphed_callables", **others)
    return torch.cuda.make_graphed_callables(
        modules, sample_args, num_warmup_iters, allow_unused_input, pool
    )
