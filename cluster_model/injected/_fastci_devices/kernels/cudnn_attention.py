"""cuDNN's attention operators. Each is named and called as in ATen.

Their tensors are (batch, head, position, feature), or (position, head, feature) if packed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from _fastci_devices.kernels.attention import Attention
from _fastci_devices.libraries.use import HALVES, require


def cudnn_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    longest_query: int,
    longest_key: int,
    _wants_totals: bool,
    dropout: float = 0,
    is_causal: bool = False,
    _return_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    require(
        query.dtype in HALVES, "Expected query, key and value to all be of dtype: {Half, BFloat16}"
    )
    require(
        query.size(-1) % 8 == 0 and query.size(-1) <= 256,
        "head_dim should be a multiple of 8, and at most 256",
    )
    seed = (
        torch.randint(1 << 62, (), device=query.device)
        if dropout
        else query.new_zeros((), dtype=torch.long)
    )
    starts = query_starts, key_starts
    result, totals = _attention(
        (query, key, value), bias, starts, dropout, is_causal, seed, scale
    ).forward()
    result, totals = (
        (result.transpose(1, 2), totals[..., None])
        if query_starts is None
        else (result[0], totals[0])
    )
    return (
        result,
        totals,
        *starts,
        longest_query,
        longest_key,
        seed,
        torch.zeros_like(seed),
        None,  # the debug mask
    )


def cudnn_attention_backward(
    d_result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    totals: Tensor,
    seed: Tensor,
    _offset: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    starts = query_starts, key_starts
    attention = _attention((query, key, value), bias, starts, dropout, is_causal, seed, scale)
    if query_starts is None:
        results = d_result.transpose(1, 2), result.transpose(1, 2), totals.flatten(2)
        return tuple(each.transpose(1, 2) for each in attention.backward(*results)[0])
    return tuple(
        each[0] for each in attention.backward(d_result[None], result[None], totals[None])[0]
    )


def scaled_dot_product_cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *arguments: Any, **options: Any
) -> tuple[Any, ...]:
    sequences = None, None, query.size(2), key.size(2)
    return cudnn_attention_forward(query, key, value, bias, *sequences, *arguments, **options)


scaled_dot_product_cudnn_attention_backward = cudnn_attention_backward


def _attention(
    operands: tuple[Tensor, ...],
    bias: Tensor | None,
    starts: tuple[Tensor | None, Tensor | None],
    dropout: float,
    is_causal: bool,
    seed: Tensor,
    scale: float | None,
) -> Attention:
    query, key, value = (t.transpose(1, 2) if starts[0] is None else t[None] for t in operands)
    right = 0 if is_causal else -1
    return Attention(
        query, key, value, *starts, scale, dropout, seed, -1, right, aligns_ends=False, bias=bias
    )
