"""Rotary embedding, by a table of angles of (position, 1, 1, feature)."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from _fastci_devices.libraries import use
from _fastci_devices.libraries.elementwise import rotated


def own_positions(length: int, ranks: int, rank: int, device: torch.device) -> Tensor:
    """Of a context that is split, a rank has two chunks that are as far from either end."""
    whole = torch.arange(length * ranks, device=device)
    return (
        whole
        if ranks == 1
        else whole.view(2 * ranks, -1)[rank :: 2 * (ranks - rank) - 1][:2].flatten()
    )


class RotaryPositionEmbedding(nn.Module):
    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        *,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        dim, self.interleaved = int(dim * min(rotary_percent, 1)), interleaved
        self.register_buffer(
            "inv_freq", rotary_base ** -(torch.arange(0, dim, 2, device="cuda") / dim)
        )

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        places = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device)
        angles = places[:, None, None, None] * self.inv_freq
        return angles.repeat_interleave(2, -1) if self.interleaved else angles.repeat(1, 1, 1, 2)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    use.note("transformer-engine")
    use.refuse("rotary embedding", start_positions=start_positions)
    lengths = [t.size(int(tensor_format == "bshd"))]
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise AssertionError("cu_seqlens must not be None when tensor_format is 'thd'.")
        lengths = [(b - a) // cp_size for a, b in pairwise(use.values_of(cu_seqlens))]
    message = f"Rotary Embeddings only supported up to {len(freqs)} sequence length!"
    use.require(max(lengths) * cp_size <= len(freqs), message, AssertionError)
    places = torch.cat([own_positions(each, cp_size, cp_rank, t.device) for each in lengths])
    if tensor_format == "thd":
        places = nn.functional.pad(places, (0, len(t) - len(places)))
    angles = freqs[places].float()
    angles = angles if tensor_format == "sbhd" else angles[:, 0]
    return rotated(t, angles.cos(), angles.sin(), interleaved)


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, qkv_split_arg_list: list[int], **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The last dimension holds a group's queries, then its key and its value."""
    queries, key, value = torch.split(qkv, qkv_split_arg_list, -1)
    queries = queries.reshape(*queries.shape[:2], -1, key.size(-1))
    turned = (
        apply_rotary_pos_emb(*each, **options) for each in ((queries, q_freqs), (key, k_freqs))
    )
    return next(turned), next(turned), value.contiguous()
