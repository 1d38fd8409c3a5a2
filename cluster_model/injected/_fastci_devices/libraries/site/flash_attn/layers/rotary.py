"""Rotary embedding of (batch, position, head, feature), by tables of (position, feature / 2)."""

from __future__ import annotations

from torch import Tensor

from _fastci_devices.libraries import use
from _fastci_devices.libraries.elementwise import rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    use.note("flash-attn")
    if cu_seqlens is not None or isinstance(seqlen_offsets, Tensor):
        use.lacks("rotary embedding of packed or shifted sequences")
    use.require(
        len(cos) >= x.size(1) + seqlen_offsets, "seqlen_ro must be >= seqlen", AssertionError
    )
    use.require(2 * cos.size(1) <= x.size(3), "rotary_dim must be <= headdim", AssertionError)
    tables = (each[seqlen_offsets : seqlen_offsets + x.size(1), None] for each in (cos, sin))
    cos, sin = (t.repeat_interleave(2, -1) if interleaved else t.repeat(1, 1, 2) for t in tables)
    result = rotated(x, cos, sin, interleaved)
    return x.copy_(result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb
