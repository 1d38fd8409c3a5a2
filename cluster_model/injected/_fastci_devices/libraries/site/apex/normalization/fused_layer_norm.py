"""The modules also take the CPU's tensors. The mixed ones give their weight's type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from _fastci_devices.libraries import use
from _fastci_devices.libraries.elementwise import normalised


class FusedLayerNormAffineFunction:
    @staticmethod
    def forward(
        ctx: object,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        use.note("apex")
        use.require(input.is_cuda, "input must be a CUDA tensor")
        return normalised(input, normalized_shape, weight, bias, eps)

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        return cls.forward(None, *arguments)


class FusedLayerNorm(nn.Module):
    _is_rms = _is_mixed = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
        self.normalized_shape, self.eps = torch.Size(shape), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        self.weight = nn.Parameter(torch.ones(shape)) if elementwise_affine else None
        if not self._is_rms:
            self.bias = nn.Parameter(torch.zeros(shape)) if elementwise_affine else None

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            nn.init.constant_(parameter, float(name == "weight"))

    def forward(self, input: Tensor) -> Tensor:
        use.note("apex")
        bias = None if self._is_rms else self.bias
        result = normalised(
            input, self.normalized_shape, self.weight, bias, self.eps, is_rms=self._is_rms
        )
        return (
            result.to(self.weight.dtype) if self._is_mixed and self.weight is not None else result
        )


class FusedRMSNorm(FusedLayerNorm):
    _is_rms = True


class MixedFusedLayerNorm(FusedLayerNorm):
    _is_mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _is_mixed = True
