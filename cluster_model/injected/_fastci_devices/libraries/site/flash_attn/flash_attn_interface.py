"""Each parameter is spelt out, since transformers reads signatures to learn what is supported."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries import use
from _fastci_devices.libraries.attention import Attention
from _fastci_devices.libraries.use import require


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    _check(q, k, v, dimensions=4)
    require(q.size(0) == k.size(0) > 0, "batch size must be positive, and the same in q and k")
    attention = _attention(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(*attention(q, k, v), return_attn_probs, dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    slopes_by_batch = alibi_slopes is not None and alibi_slopes.dim() > 1
    use.refuse("flash-attn", block_table=block_table, slopes_by_sequence=slopes_by_batch)
    _check(q, k, v, dimensions=3)
    for side, starts, longest, tensor in (
        ("q", cu_seqlens_q, max_seqlen_q, q),
        ("k", cu_seqlens_k, max_seqlen_k, k),
    ):
        require(starts.dtype == torch.int32, f"cu_seqlens_{side} must have dtype int32")
        require(starts.is_cuda, f"cu_seqlens_{side} must be on CUDA")
        # A real kernel would say nothing of these two, and give garbage.
        bounds = use.values_of(starts)
        lengths = [b - a for a, b in pairwise(bounds)]
        require(
            min(lengths) >= 0 and bounds[-1] <= len(tensor),
            f"cu_seqlens_{side} does not fit {side}",
        )
        require(max(lengths) <= longest, f"a sequence is longer than max_seqlen_{side}")
    attention = _attention(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    found = attention.packed((q, k, v), cu_seqlens_q, cu_seqlens_k)
    return _returned(*found, return_attn_probs, dropout_p)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


def flash_attn_with_kvcache(*_: object, **__: object) -> None:
    use.lacks("flash_attn_with_kvcache")


def _check(q: Tensor, k: Tensor, v: Tensor, dimensions: int) -> None:
    use.note("flash-attn")
    require(q.dtype in use.HALVES, "FlashAttention only support fp16 and bf16 data type")
    for name, each in ("q", q), ("k", k), ("v", v):
        require(each.dtype == q.dtype, f"query and {name} must have the same dtype")
        require(each.is_cuda, f"{name} must be on CUDA")
        require(each.dim() == dimensions, f"{name} must have {dimensions} dimensions")
    require(q.size(-1) <= 256, "FlashAttention forward only supports head dimension at most 256")
    require(k.size(-1) == q.size(-1), "k must have the head size of q")
    require(v.shape == k.shape, "v must have the shape of k")
    is_shared_evenly = q.size(-2) % k.size(-2) == 0
    require(is_shared_evenly, "Number of heads in key/value must divide number of heads in query")


def _attention(
    dropout: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> Attention:
    require(not (softcap > 0 and dropout), "Softcapping does not support dropout for now")
    require(slopes is None or slopes.dtype == torch.float32, "ALiBi slopes must have dtype fp32")
    attention = Attention(scale, dropout, window, softcap=softcap, slopes=slopes)
    return replace(attention, window=(window[0], 0)) if causal else attention


def _returned(result: Tensor, totals: Tensor, with_details: bool, dropout: float) -> Any:
    use.refuse("flash-attn", mask_of_dropout=with_details and dropout)
    return (result, totals, result.new_empty(0)) if with_details else result
