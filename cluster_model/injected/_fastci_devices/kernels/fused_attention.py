"""CUDA's flash and memory-efficient attention operators. Each is named and called as in ATen."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.kernels.attention import Attention

Results = tuple[Any, ...]

_HALVES = torch.half, torch.bfloat16
_NO_MASK, _CAUSAL_FROM_END = 0, 2  # of `custom_mask_type`
_TOTALS_STEP = 32  # the efficient kernel pads its log-sum-exps to a multiple


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    num_splits: int | None = None,  # changes only how a GPU shares the work
    **options: Any,
) -> Results:
    _refuse(return_debug_mask=return_debug_mask or None)
    seed = _seed(query, dropout)
    operands = query, key, value
    result, totals = _flash(
        operands, query_starts, key_starts, dropout, is_causal, seed, **options
    ).forward()
    totals.masked_fill_(totals.isneginf(), torch.inf)
    if query_starts is not None:
        totals = totals[0]
    state = seed.repeat(2).to(torch.uint64)
    return _laid_out_like(query, result), totals, state, state.new_zeros(()), query.new_empty(0)


def flash_attention_forward_no_dropout_inplace(
    out: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    result, totals, *_ = flash_attention_forward(*arguments, **options)
    out.copy_(result)
    return cast(Tensor, totals)


def flash_attention_backward(
    d_result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    totals: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    dropout: float,
    is_causal: bool,
    state: Tensor,
    _unused: Tensor,
    **options: Any,
) -> Results:
    operands, seed = (query, key, value), state[0] if dropout else state
    attention = _flash(operands, query_starts, key_starts, dropout, is_causal, seed, **options)
    if query_starts is not None:
        d_result, result, totals = d_result[None], result[None], totals[None]
    gradients, _ = attention.backward(d_result, result, totals)
    return tuple(map(_laid_out_like, operands, gradients))


def efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    longest_query: int | None,
    longest_key: int | None,
    dropout: float,
    mask_type: int,
    wants_totals: bool = False,
    **options: Any,
) -> Results:
    operands, seed = (query, key, value), _seed(query, dropout, "cpu")
    attention = _efficient(
        operands, bias, query_starts, key_starts, dropout, mask_type, seed, **options
    )
    result, totals = attention.forward()
    totals.masked_fill_(totals.isneginf(), 0)
    if query_starts is None or longest_query is None:
        longest_query = query.size(1)
    width = longest_query + -longest_query % _TOTALS_STEP if wants_totals else 0
    parts = [totals[:, :, rows] for rows, _ in attention.sequences()]
    padded = [torch.constant_pad_nd(each, (0, width - each.size(2)), torch.inf) for each in parts]
    longest = longest_query, longest_key or key.size(1)
    return result, torch.cat(padded), seed, torch.zeros_like(seed), *longest


def efficient_attention_backward(
    d_result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    result: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    totals: Tensor,
    dropout: float,
    seed: Tensor,
    _offset: Tensor,
    mask_type: int,
    wants_d_bias: bool,
    num_splits_key: int | None = None,  # changes only how a GPU shares the work
    **options: Any,
) -> Results:
    attention = _efficient(
        (query, key, value), bias, query_starts, key_starts, dropout, mask_type, seed, **options
    )
    _require(totals.size(2) >= min(query.size(1), 1), "LSE is not correctly aligned (strideH)")
    parts = zip(torch.split(totals, query.size(0)), attention.sequences(), strict=True)
    totals = torch.cat([each[:, :, : rows.stop - rows.start] for each, (rows, _) in parts], 2)
    gradients, d_bias = attention.backward(d_result, result, totals)
    return *gradients, d_bias if wants_d_bias else None


# These four take and give heads before positions.


def scaled_dot_product_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Results:
    sequences = None, None, query.size(2), key.size(2)
    query, key, value = _swapped(query, key, value)
    result, totals, *rest = flash_attention_forward(
        query, key, value, *sequences, dropout, is_causal, return_debug_mask, scale=scale
    )
    return *_swapped(result), totals, *sequences, *rest


def scaled_dot_product_flash_attention_backward(*arguments: Any, **options: Any) -> Results:
    return _swapped(*flash_attention_backward(*_swapped(*arguments[:5]), *arguments[5:], **options))


def scaled_dot_product_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_totals: bool,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Results:
    query, key, value = _swapped(query, key, value)
    result, *rest = efficient_attention_forward(
        query,
        key,
        value,
        bias,
        None,
        None,
        None,
        None,
        dropout,
        is_causal,
        wants_totals,
        scale=scale,
    )
    return *_swapped(result), *rest[:3]


def scaled_dot_product_efficient_attention_backward(
    d_result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    result: Tensor,
    totals: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> Results:
    tensors: Results = *_swapped(d_result, query, key, value), bias, *_swapped(result)
    rest: Results = None, None, 0, 0, totals, dropout, seed, offset, is_causal, wanted[3]
    *gradients, d_bias = efficient_attention_backward(*tensors, *rest, scale=scale)
    return *_swapped(*gradients), d_bias


def _flash(
    operands: tuple[Tensor, Tensor, Tensor],
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    dropout: float,
    is_causal: bool,
    seed: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> Attention:
    _refuse(**others)
    query, key, value = operands if query_starts is None else (each[None] for each in operands)
    _require(query.dtype in _HALVES, "FlashAttention only support fp16 and bf16 data type")
    _check_operands(query, key, value, query_starts, key_starts)
    features = query.size(3)
    _require(features <= 256, "FlashAttention forward only supports head dimension at most 256")
    _require(features % 8 == 0, "head_size must be a multiple of 8, this is ensured by padding!")
    _require(value.shape == key.shape, "v must have the shape of k")
    left, right = (-1 if each is None else each for each in (window_size_left, window_size_right))
    window = left, 0 if is_causal else right
    return Attention(
        query, key, value, query_starts, key_starts, scale, dropout, seed, *window, aligns_ends=True
    )


def _efficient(
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    dropout: float,
    mask_type: int,
    seed: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    **others: object,
) -> Attention:
    _refuse(**others, bias_of_packed_sequences=None if query_starts is None else bias)
    query, key, _ = operands
    _require(
        query.dtype in (torch.float, *_HALVES), "Only fp32, half & bf16 supported at the moment"
    )
    _check_operands(*operands, query_starts, key_starts)
    if not torch_private.efficient_attention_shares_heads():
        _require(query.size(2) == key.size(2), "Expected query.size(2) == key.size(2) to be true")
    is_aligned = all(each.stride(2) * each.itemsize % 16 == 0 for each in operands)
    _require(is_aligned, "cutlassF: no kernel found to launch!")
    _require(not window_size or mask_type != _NO_MASK, "custom_mask_type not supported")
    if bias is not None:
        _require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        shape = query.size(0), query.size(2), query.size(1), key.size(1)
        _require(bias.shape == shape, "attn_bias: wrong shape")
        is_aligned = shape[2] == 1 or bias.stride(2) * bias.itemsize % 16 == 0
        _require(is_aligned, "attn_bias is not correctly aligned")
    window = (window_size or 0) - 1, -1 if mask_type == _NO_MASK else 0
    aligns_ends = mask_type == _CAUSAL_FROM_END
    return Attention(
        *operands, query_starts, key_starts, scale, dropout, seed, *window, aligns_ends, bias
    )


def _check_operands(query: Tensor, key: Tensor, value: Tensor, *starts: Tensor | None) -> None:
    _require(query.size(3) == key.size(3), "query and key must have the same head size")
    for name, each in ("query", query), ("key", key), ("value", value):
        _require(each.dtype == query.dtype, f"query and {name} must have the same dtype")
        _require(each.stride(3) == 1, "Input tensor must have contiguous last dimension")
        _require(each.size(0) == query.size(0), f"query and {name} must have the same batch size")
        _require(
            query.size(2) % each.size(2) == 0,
            "Number of heads in key/value must divide number of heads in query",
        )
    for name, given in zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True):
        if given is not None:
            _require(given.dtype == torch.int32, f"{name} must have dtype int32")
            _require(given.is_cuda, f"{name} must be on CUDA")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _refuse(**options: object) -> None:
    if names := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(f"This needs a real GPU: fused attention with {names[0]}")


def _seed(query: Tensor, dropout: float, device: str | None = None) -> Tensor:
    """From which backward draws the same dropout. Without dropout, the GPU's generator stays."""
    if dropout:
        return torch.randint(1 << 62, (), device=query.device).to(device)
    return torch.zeros((), dtype=torch.long, device=device or query.device)


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(model).copy_(values.view(model.shape))


def _swapped(*tensors: Tensor) -> Results:
    return tuple(each.transpose(1, 2) for each in tensors)
