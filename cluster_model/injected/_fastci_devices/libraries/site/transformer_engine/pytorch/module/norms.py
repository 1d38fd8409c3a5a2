"""Norms whose weight may be stored as its distance from one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from _fastci_devices.libraries import use
from _fastci_devices.libraries.elementwise import normalised


class _Norm(nn.Module):
    has_bias: bool

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        device: Any = "cuda",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        given: Any = hidden_size if normalized_shape is None else normalized_shape
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        blank = torch.empty(given, dtype=dtype or params_dtype, device=device)
        self.weight = nn.Parameter(blank)
        if self.has_bias:
            self.bias = nn.Parameter(torch.empty_like(blank))
        self._start()

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init:
            if self.weight.is_meta:
                self.to_empty(device="cuda")
            self._start()

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        return None

    def forward(self, inp: Tensor) -> Tensor:
        use.note("transformer-engine")
        use.require(inp.is_cuda, "TransformerEngine needs CUDA.", AssertionError)
        is_cast = torch.is_autocast_enabled("cuda")
        inp = inp.to(torch.get_autocast_dtype("cuda") if is_cast else self.weight.dtype)
        weight = self.weight.float() + self.zero_centered_gamma
        bias = self.bias if self.has_bias else None
        return normalised(inp, weight.shape, weight, bias, self.eps, is_rms=not self.has_bias)

    def _start(self) -> None:
        for name, parameter in self.named_parameters():
            nn.init.constant_(parameter, float(name == "weight" and not self.zero_centered_gamma))
            if self.sequence_parallel is not None:
                vars(parameter)["sequence_parallel"] = self.sequence_parallel


class LayerNorm(_Norm):
    has_bias = True


class RMSNorm(_Norm):
    has_bias = False
