"""apex's product that adds a weight's gradient to a buffer."""

from __future__ import annotations

import torch
from torch import Tensor

from _fastci_devices.libraries import use


def wgrad_gemm_accum_fp32(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    use.require(total.dtype == torch.float32, f"expected scalar type Float but found {total.dtype}")
    _accumulate(inputs, d_outputs, total)


def wgrad_gemm_accum_fp16(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    use.require(
        total.dtype == inputs.dtype and total.dtype in use.HALVES, "expected halves of one type"
    )
    _accumulate(inputs, d_outputs, total)


def _accumulate(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    use.note("apex")
    product = d_outputs.data.flatten(0, -2).float().T @ inputs.data.flatten(0, -2).float()
    total.data.add_(product)
