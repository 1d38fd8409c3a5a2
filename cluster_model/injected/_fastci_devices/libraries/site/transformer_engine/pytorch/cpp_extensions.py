"""The matrix product that frameworks call directly, for a result wider than its operands."""

from __future__ import annotations

import torch
from torch import Tensor

from _fastci_devices.libraries import use


@torch.no_grad()
def general_gemm(
    A: Tensor,
    B: Tensor,
    workspace: Tensor,
    out_dtype: torch.dtype | None = None,
    quantization_params: object = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    **overlap: object,
) -> tuple[Tensor, Tensor | None, None, None]:
    """`layout` is cuBLAS's, by columns: the result is B times A, each transposed for a T."""
    use.note("transformer-engine")
    use.refuse("general_gemm", quantization_params=quantization_params, gelu=gelu, **overlap)
    use.require(layout in ("TN", "NN", "NT"), f"GEMM has no layout {layout}", AssertionError)
    use.require(accumulate or not beta, "beta must be zero unless it accumulates", ValueError)
    use.require(A.is_cuda and B.is_cuda, "GEMM needs its operands on a GPU")
    is_known = A.dtype == B.dtype and A.dtype in (*use.HALVES, torch.float32)
    use.require(is_known, f"GEMM does not multiply {A.dtype} by {B.dtype}")
    right, rows = (each.reshape(-1, each.size(-1)).float() for each in (A, B))
    if layout == "NT":
        result = rows.T @ right
    else:
        result = rows @ (right.T if layout == "TN" else right)
        result = result.view(*B.shape[:-1], result.size(1))
    result *= alpha
    if bias is not None and not grad:
        result += bias
    if out is None:
        out = result.new_empty(result.shape, dtype=out_dtype or A.dtype)
    use.require(out.is_contiguous(), "GEMM's output is not contiguous", ValueError)
    use.require(out.shape == result.shape, f"GEMM's output must have the shape {[*result.shape]}")
    use.require(out_dtype in (None, out.dtype), f"GEMM's output must have the type {out_dtype}")
    out.copy_(result.add_(out, alpha=1 if beta is None else beta) if accumulate else result)
    return out, rows.sum(0).to(out.dtype) if grad and bias is not None else None, None, None
