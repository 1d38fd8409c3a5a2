"""The linear layers, alone, behind a norm, in pairs and in groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from _fastci_devices.libraries import use
from _fastci_devices.libraries.elementwise import normalised
from transformer_engine.pytorch.distributed import set_tensor_model_parallel_attributes
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
from transformer_engine.pytorch.module.product import product

Start = Callable[[Tensor], object] | None
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functools.partial(nn.functional.gelu, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": torch.relu,
    "silu": nn.functional.silu,
    "srelu": lambda x: x.relu().square(),
}
_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "swiglu": "silu", "sreglu": "srelu"}


class _Layer(TransformerEngineBaseModule):
    def __init__(self, bias: bool, return_bias: bool, **options: Any) -> None:
        super().__init__(**options)
        self.use_bias, self.return_bias = bias, return_bias
        self.apply_bias = bias and not return_bias

    def add_linear(
        self, names: tuple[str, str], features: tuple[int, int], mode: str | None, start: Start
    ) -> tuple[int, int]:
        """`names` are of the weight and the bias. Returns this rank's share of the features."""
        use.require(
            mode in ("row", "column", None), f"parallel_mode {mode} not supported", AssertionError
        )
        inputs, outputs = (
            self._share(n, mode == way) for n, way in zip(features, ("row", "column"), strict=True)
        )
        start = start or functools.partial(nn.init.normal_, std=0.023)
        weight = self.add_parameter(names[0], (outputs, inputs), start, is_random=True)
        set_tensor_model_parallel_attributes(weight, True, int(mode == "row"), 1)
        if not self.use_bias:
            setattr(self, names[1], weight.new_empty(0).detach())
            return inputs, outputs
        bias = self.add_parameter(names[1], (outputs,), nn.init.zeros_)
        if mode == "row":
            vars(bias)["sequence_parallel"] = self.sequence_parallel
        elif mode == "column":
            set_tensor_model_parallel_attributes(bias, True, 0, 1)
        return inputs, outputs

    def add_norm(
        self, features: int, eps: float, normalization: str, zero_centered_gamma: bool
    ) -> None:
        use.require(
            normalization in ("LayerNorm", "RMSNorm"),
            "Unsupported normalization type!",
            AssertionError,
        )
        self.eps, self.normalization, self.zero_centered_gamma = (
            eps,
            normalization,
            zero_centered_gamma,
        )
        start = nn.init.zeros_ if zero_centered_gamma else nn.init.ones_
        added = [self.add_parameter("layer_norm_weight", (features,), start)]
        if normalization == "RMSNorm":
            self.layer_norm_bias = None
        else:
            added.append(self.add_parameter("layer_norm_bias", (features,), nn.init.zeros_))
        for each in added:
            vars(each)["sequence_parallel"] = self.sequence_parallel

    def normalised(self, inp: Tensor) -> Tensor:
        weight = self.tensor("layer_norm_weight").float() + self.zero_centered_gamma
        is_rms = self.normalization == "RMSNorm"
        return normalised(inp, weight.shape, weight, self.layer_norm_bias, self.eps, is_rms=is_rms)

    def tensor(self, name: str) -> Tensor:
        found: Tensor = getattr(self, name)
        return found

    def returned(self, result: Tensor, bias_name: str, *more: Tensor) -> Any:
        bias = self.tensor(bias_name).to(result.dtype)
        results = result + bias if self.apply_bias else result, *[bias] * self.return_bias, *more
        return results if results[1:] else results[0]

    def _share(self, features: int, is_split: bool) -> int:
        ranks = self.tp_size if is_split else 1
        use.require(
            features % ranks == 0, f"{features} is not divisible by {ranks}", AssertionError
        )
        return features // ranks


class Linear(_Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Start = None,
        parallel_mode: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(bias, return_bias, **options)
        self.parallel_mode, self.weight_names, self.bias_names = parallel_mode, ["weight"], ["bias"]
        self.in_features, self.out_features = self.add_linear(
            ("weight", "bias"), (in_features, out_features), parallel_mode, init_method
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        operands = self.prepared(inp), self.tensor("weight")
        return self.returned(
            product(self, self.parallel_mode, *operands, is_first_microbatch), "bias"
        )


class LayerNormLinear(_Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Start = None,
        parallel_mode: str | None = None,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(bias, return_bias, **options)
        self.parallel_mode, self.weight_names, self.bias_names = parallel_mode, ["weight"], ["bias"]
        self.return_layernorm_output = return_layernorm_output
        self.add_norm(
            self._share(in_features, parallel_mode == "row"),
            eps,
            normalization,
            zero_centered_gamma,
        )
        self.in_features, self.out_features = self.add_linear(
            ("weight", "bias"), (in_features, out_features), parallel_mode, init_method
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        inp = self.normalised(self.prepared(inp))
        result = product(self, self.parallel_mode, inp, self.tensor("weight"), is_first_microbatch)
        return self.returned(result, "bias", *[inp] * self.return_layernorm_output)


class LayerNormMLP(_Layer):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Start = None,
        output_layer_init_method: Start = None,
        activation: str = "gelu",
        set_parallel_mode: bool = False,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(bias, return_bias, **options)
        self.activation, self.return_layernorm_output = activation, return_layernorm_output
        self._activate = _ACTIVATIONS[_GATED.get(activation, activation)]
        self._modes = ("column", "row") if set_parallel_mode else (None, None)
        self.add_norm(hidden_size, eps, normalization, zero_centered_gamma)
        widening = hidden_size, ffn_hidden_size * (1 + (activation in _GATED))
        self.add_linear(("fc1_weight", "fc1_bias"), widening, self._modes[0], init_method)
        narrowing = ffn_hidden_size, hidden_size
        self.add_linear(
            ("fc2_weight", "fc2_bias"), narrowing, self._modes[1], output_layer_init_method
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        inp = self.normalised(self.prepared(inp))
        hidden = product(self, self._modes[0], inp, self.tensor("fc1_weight"), is_first_microbatch)
        if self.use_bias:
            hidden = hidden + self.tensor("fc1_bias").to(hidden.dtype)
        gate, *values = hidden.chunk(1 + (self.activation in _GATED), -1)
        hidden = self._activate(gate) * values[0] if values else self._activate(gate)
        result = product(
            self, self._modes[1], hidden, self.tensor("fc2_weight"), is_first_microbatch
        )
        return self.returned(result, "fc2_bias", *[inp] * self.return_layernorm_output)


class GroupedLinear(_Layer):
    """Its callers do the communication."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Start = None,
        parallel_mode: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(bias, return_bias, **options)
        self.num_gemms, self.parallel_mode = num_gemms, parallel_mode
        for n in range(num_gemms):
            self.in_features, self.out_features = self.add_linear(
                (f"weight{n}", f"bias{n}"), (in_features, out_features), parallel_mode, init_method
            )

    def forward(
        self, inp: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None
    ) -> Any:
        message = "Number of splits should match number of GEMMs."
        use.require(len(m_splits) == self.num_gemms, message, AssertionError)
        rows = self.prepared(inp).flatten(0, -2)
        biases = [self.tensor(f"bias{n}").to(rows.dtype) for n in range(self.num_gemms)]
        parts = []
        for n, part in enumerate(torch.split(rows, [*map(int, m_splits)])):
            part = product(self, None, part, self.tensor(f"weight{n}"), is_first_microbatch)
            parts.append(part + biases[n] if self.apply_bias else part)
        result = torch.cat(parts).view(*inp.shape[:-1], self.out_features)
        return (result, biases) if self.return_bias else result

    def backward_dw(self) -> None:
        for _ in range(self.num_gemms):
            super().backward_dw()
