"""Attention in each of the layouts, masks and kinds of parallelism that the layer takes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries import use
from _fastci_devices.libraries.attention import Attention
from transformer_engine.pytorch import distributed
from transformer_engine.pytorch.attention.rope import own_positions
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

_MASKS = {
    *("no_mask", "padding", "arbitrary", "causal", "padding_causal"),
    *("causal_bottom_right", "padding_causal_bottom_right"),
}


class DotProductAttention(TransformerEngineBaseModule):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self.num_attention_heads, self.layer_number = num_attention_heads, layer_number or 1
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        message = "The number of attention heads must be divisible by the number of GQA groups!"
        use.require(num_attention_heads % self.num_gqa_groups == 0, message, AssertionError)
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        sizes = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = sizes
        self.qkv_format, self.attn_mask_type, self.window_size = (
            qkv_format,
            attn_mask_type,
            window_size,
        )
        self.attention_dropout, self.attention_type = attention_dropout, attention_type
        self.softmax_scale = softmax_scale
        is_pair = window_size is None or len(window_size) == 2
        use.require(is_pair, "window_size should be a pair", AssertionError)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: object,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Whichever way is asked for, keys and values are gathered."""
        self.cp_group, self.cp_global_ranks, self.cp_comm_type = (
            cp_group,
            cp_global_ranks,
            cp_comm_type,
        )

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: object = None,
        pad_between_seqs: bool | None = None,
    ) -> Tensor:
        tensors, layout = (query_layer, key_layer, value_layer), qkv_format or self.qkv_format
        mask_type = (
            (attn_mask_type or self.attn_mask_type)
            .replace(",", "_")
            .replace("causal_padding", "padding_causal")
        )
        self._check(*tensors, mask_type, layout)
        is_other_bias = core_attention_bias_type not in ("no_bias", "post_scale_bias")
        use.refuse("attention", inference_params=inference_params, bias_of_this_type=is_other_bias,
                   hierarchical_context_parallelism=isinstance(self.cp_group, list))  # fmt: skip
        left, right = window_size or self.window_size or (-1, -1)
        attention = Attention(
            self.softmax_scale,
            self.attention_dropout * self.training,
            (left, 0 if "causal" in mask_type else right),
            aligns_ends=mask_type not in ("causal", "padding_causal"),
        )
        has_tracker = self.get_rng_state_tracker and not self.sequence_parallel
        with self.get_rng_state_tracker().fork() if has_tracker else nullcontext():  # type: ignore[misc]
            if layout == "thd":
                starts = cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
                return self._packed(attention, tensors, starts).flatten(1)
            query, key, value = (
                each.transpose(0, 1) if layout == "sbhd" else each for each in tensors
            )
            hidden = _hidden(mask_type, attention_mask, (cu_seqlens_q, cu_seqlens_kv), query, key)
            result = self._attend(
                replace(attention, hidden=hidden), query, key, value, core_attention_bias
            )
        return (result.transpose(0, 1) if layout == "sbhd" else result).flatten(2).contiguous()

    def _check(
        self, query: Tensor, key: Tensor, value: Tensor, mask_type: str, layout: str
    ) -> None:
        use.note("transformer-engine")
        heads = self.num_gqa_groups_per_partition
        for is_right, message in (
            (
                query.is_cuda and key.is_cuda and value.is_cuda,
                "DotProductAttention only supports CUDA tensors.",
            ),
            (
                query.dtype == key.dtype == value.dtype,
                "Queries, keys and values must have the same data type!",
            ),
            (
                key.shape[:-1] == value.shape[:-1],
                "Keys and values must have the same batch size, sequence length and heads!",
            ),
            (
                key.size(-1) == self.hidden_size_per_attention_head_k,
                f"Keys have head_dim = {key.size(-1)}, but expected another",
            ),
            (
                value.size(-1) == self.hidden_size_per_attention_head_v,
                f"Values have head_dim = {value.size(-1)}, but expected another",
            ),
            (key.size(-2) == heads, f"Keys and values must have num_gqa_group = {heads} heads!"),
            (mask_type in _MASKS, f"Attention mask type {mask_type} is not supported!"),
            (
                query.dim() == len(layout),
                f"Queries must have {len(layout)} dimensions when qkv_format = {layout}!",
            ),
            (
                layout != "thd" or "padding" in mask_type,
                "Attention mask type must be padding or padding_causal for qkv_format=thd!",
            ),
        ):
            use.require(is_right, message, AssertionError)
        # Only the unfused kernel takes float32, and only the others split the context.
        is_on = {
            n: os.environ.get(f"NVTE_{n}_ATTN", "1") != "0" for n in ("FLASH", "FUSED", "UNFUSED")
        }
        has_fused = query.dtype in use.HALVES and (is_on["FLASH"] or is_on["FUSED"])
        message = "No dot product attention backend is available for the provided inputs."
        use.require(
            has_fused or (is_on["UNFUSED"] and self._context_ranks() == 1), message, ValueError
        )

    def _context_ranks(self) -> int:
        return (
            1
            if self.cp_group is None or isinstance(self.cp_group, list)
            else int(self.cp_group.size())
        )

    def _attend(
        self,
        attention: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        if (ranks := self._context_ranks()) > 1:
            places = [own_positions(key.size(1), ranks, rank, key.device) for rank in range(ranks)]
            order = torch.cat(places).argsort()
            gather: Any = _Gather.apply
            key, value = (
                gather(each.transpose(0, 1), self.cp_group)[order].transpose(0, 1)
                for each in (key, value)
            )
            attention = replace(
                attention,
                positions=own_positions(query.size(1), ranks, self.cp_group.rank(), key.device),
            )
        return attention(query, key, value, bias)[0]

    def _packed(
        self, attention: Attention, tensors: tuple[Tensor, ...], starts: tuple[Any, ...]
    ) -> Tensor:
        """A sequence may be followed by padding, where the starts with it are given too."""
        for each in starts[:2]:
            use.require(
                each is not None,
                "cu_seqlens_q and cu_seqlens_kv can not be None when qkv_format = thd!",
                AssertionError,
            )
            use.require(
                each.dtype == torch.int32,
                "cu_seqlens_q and cu_seqlens_q must both be in dtype torch.int32!",
                AssertionError,
            )
        (query, key, value), ranks = tensors, self._context_ranks()
        bounds = [
            pairwise(use.values_of(starts[n % 2] if s is None else s)) for n, s in enumerate(starts)
        ]
        parts = []
        for queries, keys, *places in zip(*bounds, strict=True):
            rows, columns = (slice(first // ranks, last // ranks) for first, last in places)
            lengths = queries[1] - queries[0], keys[1] - keys[0]
            own = own_positions(
                rows.stop - rows.start,
                ranks,
                self.cp_group.rank() if ranks > 1 else 0,
                query.device,
            )
            every = torch.arange((columns.stop - columns.start) * ranks, device=query.device)
            hidden = (own >= lengths[0])[:, None] | (every >= lengths[1])
            operands = query[None, rows], key[None, columns], value[None, columns]
            parts.append(self._attend(replace(attention, hidden=hidden), *operands)[0])
        result = torch.cat(parts)
        return torch.nn.functional.pad(result, (0, 0, 0, 0, 0, len(query) - len(result)))


def _hidden(
    mask_type: str, mask: Any, starts: tuple[Any, Any], query: Tensor, key: Tensor
) -> Tensor | None:
    """True where a query does not see a key. Only the types that have a mask look at it."""
    if mask_type == "arbitrary":
        return mask.bool()  # type: ignore[no-any-return]
    if "padding" not in mask_type:
        return None
    if starts[0] is not None:
        lengths = (each.diff()[:, None, None, None] for each in starts)
        mask = [
            torch.arange(t.size(1), device=t.device) >= n
            for t, n in zip((query, key), lengths, strict=True)
        ]
    use.require(mask is not None, "Please provide attention_mask for padding!", AssertionError)
    queries, keys = (mask, mask) if isinstance(mask, Tensor) else mask
    hidden: Tensor = queries.bool().mT | keys.bool()
    return hidden


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return distributed.gather_along_first_dim(part, group)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return distributed.reduce_scatter_along_first_dim(gradients[0], ctx.group)[0], None
