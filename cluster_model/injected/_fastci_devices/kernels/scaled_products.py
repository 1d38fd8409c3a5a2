"""Products of float8 matrices that come with scales. Each is named and called as in ATen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from _fastci_devices import settings
from _fastci_devices.libraries.use import require, values_of

_BY_TENSOR_OR_ROW = {0, 1}  # of ATen's `ScalingType`
_BLOCK = 128


def scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    _result_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    _is_fast: bool = False,
) -> Tensor:
    _check(left, right, left_scale, right_scale)
    require(left.dim() == right.dim() == 2, "mat1 and mat2 must be matrices")
    require(left.size(1) == right.size(0), "mat1 and mat2 shapes cannot be multiplied")
    require(
        right.size(1) % 16 == 0,
        f"mat2 shape ({right.size(0)}x{right.size(1)}) must be divisible by 16",
    )
    product = _scaled(left, left_scale) @ _scaled(right.T, right_scale.t()).T
    return (product if bias is None else product + bias).to(dtype or left.dtype)


def scaled_mm_v2(
    left: Tensor,
    right: Tensor,
    left_scales: Sequence[Tensor],
    left_recipes: Sequence[int],
    _left_swizzle: Sequence[int],
    right_scales: Sequence[Tensor],
    right_recipes: Sequence[int],
    _right_swizzle: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    *_: object,
) -> Tensor:
    if not {*left_recipes, *right_recipes} <= _BY_TENSOR_OR_ROW:
        raise NotImplementedError("This needs a real GPU: scaled_mm with scales by block")
    return scaled_mm(left, right, left_scales[0], right_scales[0], bias, None, dtype)


def scaled_grouped_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    _result_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    _is_fast: bool = False,
) -> Tensor:
    """The scales are by row of the left operand, and by column of the right."""
    _check(left, right, left_scale, right_scale)
    require(bias is None, "Bias not supported yet")
    require(dtype in (None, torch.bfloat16), "Only bf16 high precision output types are supported")
    has_matrix = 2 in (left.dim(), right.dim())
    require((ends is not None) == has_matrix, "Have to provide offsets if there is a 2d matrix")
    a, b = left.float(), right.float()
    if ends is None:
        return (a @ b * left_scale[..., None] * right_scale[:, None]).bfloat16()
    require(ends.dtype == torch.int32, "Offsets have to be int32")
    groups = [slice(*each) for each in pairwise([0, *values_of(ends)])]
    if left.dim() == right.dim():  # the groups share out the inner dimension
        scales = left_scale.view(len(groups), -1, 1) * right_scale.view(len(groups), 1, -1)
        return (torch.stack([a[:, each] @ b[each] for each in groups]) * scales).bfloat16()
    result = a.new_empty(a.size(-2), b.size(-1), dtype=torch.bfloat16)
    for n, each in enumerate(groups):
        if left.dim() == 2:
            result[each] = a[each] @ b[n] * left_scale[each, None] * right_scale[n]
        else:
            result[:, each] = a[n] @ b[:, each] * left_scale[n, :, None] * right_scale[each]
    return result


def _check(left: Tensor, right: Tensor, *scales: Tensor) -> None:
    if settings.gpu().capability < (9, 0):
        raise NotImplementedError(
            "This needs a real GPU: torch._scaled_mm is only supported on CUDA devices with "
            'compute capability >= 9.0 or 8.9. The setting gpu-model = "h100" simulates one.'
        )
    if any(each.dtype != torch.float32 and each.element_size() == 1 for each in scales):
        raise NotImplementedError("This needs a real GPU: scaled_mm with scales by block")
    for name, each in ("mat1", left), ("mat2", right):
        is_float8 = each.is_floating_point() and each.element_size() == 1
        require(is_float8, f"Expected {name} to be Float8 or Float4_x2 matrix got {each.dtype}")
    require(
        all(each.dtype == torch.float32 for each in scales),
        "Both scale_a and scale_b must be float (fp32) tensors.",
    )
    require(
        all(each.device == left.device for each in (right, *scales)),
        "Expected all tensors to be on the same device",
    )
    require(
        not left.dtype == right.dtype == torch.float8_e5m2,
        "Multiplication of two Float8_e5m2 matrices is not supported",
    )
    require(left.size(-1) % 16 == 0, "Expected trailing dimension of mat1 to be divisible by 16")
    require(
        left.stride(-1) == right.stride(-2) == 1,
        "Only multiplication of row-major and column-major matrices is supported by cuBLASLt",
    )


def _scaled(rows: Tensor, scale: Tensor) -> Tensor:
    """By one number, by one for each row, or by one for each block of 128 columns."""
    if scale.numel() == 1:
        return rows.float() * scale.reshape(())
    choices = ({size, -(-size // _BLOCK)} for size in rows.shape)
    is_known = scale.dim() == 2 and all(
        n in c | {1} for n, c in zip(scale.shape, choices, strict=True)
    )
    require(is_known, f"Invalid scaling configuration: {[*scale.shape]} for {[*rows.shape]}")
    for dim, size in enumerate(rows.shape):
        if scale.size(dim) not in (1, size):
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
    return rows.float() * scale
