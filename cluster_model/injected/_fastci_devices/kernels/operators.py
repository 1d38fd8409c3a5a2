"""Operators that torch has only for GPUs, written in terms of those that it has for the CPU too."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from _fastci_devices import torch_private

_aten: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def install() -> None:
    kernels: dict[str, Callable[..., object]] = {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
        "batch_norm_stats": _batch_statistics,
        "batch_norm_gather_stats_with_counts": _merge_statistics,
        "batch_norm_elemt": _normalise,
        "batch_norm_backward_reduce": _normalise_backward_sums,
        "batch_norm_backward_elemt": _normalise_backward,
    }
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        if hasattr(torch.ops.aten, name):
            kernels[name] = kernels[f"{name}.Tensor"] = lambda *_: False
    if hasattr(torch.ops.aten.mm, "dtype"):
        kernels["mm.dtype"] = kernels["bmm.dtype"] = _multiply
        kernels["addmm.dtype"] = kernels["baddbmm.dtype"] = _multiply_and_add
    for kind in "flash_attention", "efficient_attention", "cudnn_attention":
        module: str = kind if kind == "cudnn_attention" else "fused_attention"
        for name in f"{kind}_forward", f"scaled_dot_product_{kind}":
            for each in name, f"{name.removesuffix('_forward')}_backward":
                kernels[f"_{each}"] = partial(_lazily, module, each)
    for module, name in (
        ("fused_attention", "flash_attention_forward_no_dropout_inplace"),
        *(("scaled_products", each) for each in ("scaled_mm", "scaled_mm_v2", "scaled_grouped_mm")),
    ):
        kernels[f"_{name}"] = partial(_lazily, module, name)
    torch_private.hide_from_dynamo(_run)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these displace a CUDA wheel's own
        for name, kernel in kernels.items():
            _aten.impl(name, partial(_run, kernel), "CUDA")


def _run(kernel: Callable[..., object], *arguments: object, **options: object) -> object:
    with torch_private.as_kernel():
        return kernel(*arguments, **options)


def _lazily(module: str, name: str, *arguments: object, **options: object) -> object:
    kernels = import_module(f"_fastci_devices.kernels.{module}")  # few processes need it
    return getattr(kernels, name)(*arguments, **options)


# Products of half-precision matrices, with a float32 result.


def _multiply(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype not in (left.dtype, _widened(left).dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return left.to(dtype) @ right.to(dtype)


def _multiply_and_add(
    term: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, beta: float = 1, alpha: float = 1
) -> Tensor:
    if term.dtype not in (dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    product = alpha * _multiply(left, right, dtype)
    return product.add(term, alpha=beta) if beta else product


# A cell's last result is a workspace, which only its backward function reads.


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    gates = _biased(from_input + from_hidden, *biases).chunk(4, 1)
    enter, forget, leave = (gates[each].sigmoid() for each in (0, 1, 3))
    candidate = gates[2].tanh()
    cell = forget * cell + enter * candidate
    return leave * cell.tanh(), cell, torch.cat([enter, forget, candidate, leave], 1)


def _lstm_cell_backward(
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
    old_cell: Tensor,
    cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    enter, forget, candidate, leave = workspace.chunk(4, 1)
    squashed = cell.tanh()
    d_hidden = torch.zeros_like(cell) if d_hidden is None else d_hidden
    d_cell = _biased(d_hidden * leave * (1 - squashed.square()), d_cell)
    parts = [
        d_cell * candidate * enter * (1 - enter),
        d_cell * old_cell * forget * (1 - forget),
        d_cell * enter * (1 - candidate.square()),
        d_hidden * squashed * leave * (1 - leave),
    ]
    d_gates = torch.cat(parts, 1)
    return d_gates, d_cell * forget, d_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    given = _biased(from_input, input_bias).chunk(3, 1)
    kept = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = ((given[each] + kept[each]).sigmoid() for each in (0, 1))
    candidate = (given[2] + reset * kept[2]).tanh()
    workspace = torch.cat([reset, update, candidate, hidden, kept[2]], 1)
    return candidate + update * (hidden - candidate), workspace


def _gru_cell_backward(
    d_hidden: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hidden, kept = workspace.chunk(5, 1)
    d_update = d_hidden * (hidden - candidate) * update * (1 - update)
    d_candidate = d_hidden * (1 - update) * (1 - candidate.square())
    d_reset = d_candidate * kept * reset * (1 - reset)
    d_given = torch.cat([d_reset, d_update, d_candidate], 1)
    d_kept = torch.cat([d_reset, d_update, d_candidate * reset], 1)
    d_biases = (each.sum(0) if has_bias else None for each in (d_given, d_kept))
    return d_given, d_kept, d_hidden * update, *d_biases


def _biased(tensor: Tensor, *biases: Tensor | None) -> Tensor:
    return sum((bias for bias in biases if bias is not None), tensor)


# The steps of SyncBatchNorm. Statistics of half-precision batches are float32.


def _batch_statistics(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(batch), _all_but_channels(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _merge_statistics(
    _batch: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverse_stds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, value in (running_mean, mean), (running_variance, squares / (total - 1)):
        if running is not None:  # as on a GPU, its version stays, or backward would refuse
            running.data.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalise(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    _eps: float,
) -> Tensor:
    scale = inverse_std if weight is None else inverse_std * weight
    normalised = (batch - _along(mean, batch)) * _along(scale, batch)
    return (normalised if bias is None else normalised + _along(bias, batch)).to(batch.dtype)


def _normalise_backward_sums(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> tuple[Tensor | None, ...]:
    dims, dtype = _all_but_channels(batch), (mean if weight is None else weight).dtype
    total = _widened(gradient).sum(dims)
    centred = (gradient * (batch - _along(mean, batch))).sum(dims)
    results = total, centred, (centred * inverse_std).to(dtype), total.to(dtype, copy=True)
    return tuple(
        result if is_wanted else None
        for result, is_wanted in zip(results, (wanted[0], *wanted), strict=True)
    )


def _normalise_backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count, scale = counts.sum(), inverse_std if weight is None else inverse_std * weight
    slope = _along(centred * inverse_std.square() / count, batch)
    projected = gradient - _along(total / count, batch) - (batch - _along(mean, batch)) * slope
    return (projected * _along(scale, batch)).to(batch.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along(per_channel: Tensor, batch: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (batch.dim() - 2))
