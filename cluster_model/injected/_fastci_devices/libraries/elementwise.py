"""Norms and rotary embedding as fused kernels compute them: in float32, whatever the types are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def normalised(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    is_rms: bool = False,
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if each is None else each.to(wide) for each in (weight, bias))
    if is_rms:
        return torch.nn.functional.rms_norm(x.to(wide), list(shape), weight, eps).to(x.dtype)
    return torch.nn.functional.layer_norm(x.to(wide), shape, weight, bias, eps).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The first features of `x`, as many as `cos` has, by rotary embedding."""
    turning, rest = x[..., : cos.size(-1)].float(), x[..., cos.size(-1) :]
    if interleaved:
        quarter = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        quarter = torch.cat([-second, first], -1)
    return torch.cat([(turning * cos + quarter * sin).to(x.dtype), rest], -1)
