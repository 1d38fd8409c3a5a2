"""CUDA's mathematical library, which the interpreter lacks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from _fastci_devices.triton_kernels import numbers
from _fastci_devices.triton_kernels.numbers import np, tl

_AS_IN_TORCH = {
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign", "cos"),
    *("cosh", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "floor", "fmod", "hypot", "isinf"),
    *("isnan", "lgamma", "log", "log10", "log1p", "log2", "nextafter", "pow", "rsqrt", "signbit"),
    *("sin", "sinh", "sqrt", "tan", "tanh", "trunc", "add", "sub", "mul", "div", "ldexp"),
}
_OTHERS: dict[str, Callable[..., torch.Tensor]] = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "divide": torch.div,
    "exp10": lambda x: 10**x,
    "finitef": torch.isfinite,
    "isfinited": torch.isfinite,
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "llrint": lambda x: x.round().long(),
    "nearbyint": torch.round,
    "rcp": torch.reciprocal,
    "rint": torch.round,
    "round": lambda x: x.trunc() + x.sign() * (x.frac().abs() >= 0.5),
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
    "tgamma": lambda x: x.lgamma().exp() * torch.where((x < 0) & (x.floor() % 2 != 0), -1, 1),
}
_KINDS = {
    "float32": tl.float32,
    "float64": tl.float64,
    "int32": tl.int32,
    "int64": tl.int64,
    "bool": tl.int1,
}


def call(name: str, *arguments: Any) -> Any:
    plain = re.sub("^fast_(.*)f$|(.*)_rn$", r"\1\2", name)
    if plain not in _AS_IN_TORCH and plain not in _OTHERS:
        raise NotImplementedError(
            f"This needs a real GPU: a Triton kernel calls libdevice's {name}"
        )
    tensors = [tl.core.to_tensor(each) for each in arguments]
    if any(each.dtype in (tl.float16, tl.bfloat16) for each in tensors):
        raise ValueError(f"input arg type does not match: libdevice's {name} takes no half floats")
    arrays = (torch.from_numpy(np.array(each.handle.data)) for each in tensors)
    values = (_OTHERS.get(plain) or getattr(torch, plain))(*arrays).numpy()
    kind = _KINDS[values.dtype.name]
    is_block = any(each.type.is_block() for each in tensors)
    return tl.tensor(
        numbers.encoded(values, kind), tl.block_type(kind, [*values.shape]) if is_block else kind
    )
