"""Runs a kernel of `torch.cuda.jiterator`, a C++ function of single elements, on the host."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import compiler

_CPP_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "std::complex<float>",
    torch.complex128: "std::complex<double>",
}
_COMPUTED_AS = {torch.half: torch.float, torch.bfloat16: torch.float, torch.chalf: torch.cfloat}

# The part of CUDA's language that is not C++, as far as the host has its equal.
_PRELUDE = """
#include <math.h>
#include <stdint.h>
#define __host__
#define __device__
#define __forceinline__ inline
auto min(auto a, auto b) { return b < a || a != a ? b : a; }
auto max(auto a, auto b) { return b > a || a != a ? b : a; }
auto rsqrt(auto x) { return 1 / sqrt(x); }
float rsqrtf(float x) { return rsqrt(x); }
"""


def install() -> None:
    torch_private.replace_jiterator(_launch)


def _launch(
    code: str,
    name: str,
    returns_by_reference: bool,
    output_count: int,
    tensors: Sequence[Tensor],
    options: dict[str, complex],
) -> Tensor | tuple[Tensor, ...]:
    with torch_private.as_kernel():
        _check_devices(tensors)
        dtype = _common_type(tensors)
        wide = _COMPUTED_AS.get(dtype, dtype)
        if wide not in _CPP_TYPES:
            raise RuntimeError(f"invalid type for jiterator: {dtype}")
        tensors = torch.broadcast_tensors(*tensors)  # type: ignore[no-untyped-call]
        # All have the same strides and no gaps, so one index walks them in step.
        blank = functools.partial(torch.empty_like, tensors[0], dtype=wide)
        inputs = [blank().copy_(each.to(dtype)) for each in tensors]
        scalars = [_scalar(each) for each in options.values()]
        outputs = [blank().zero_() for _ in range(output_count)]
        if count := inputs[0].numel():
            source = _source(code, name, returns_by_reference, inputs, scalars, outputs)
            addresses = [each.data_ptr() for each in (*inputs, *scalars, *outputs)]
            _compiled(source)(ctypes.c_int64(count), (ctypes.c_void_p * len(addresses))(*addresses))
        results = tuple(each.to(dtype) for each in outputs)
    return results[0] if output_count == 1 else results


def _check_devices(tensors: Sequence[Tensor]) -> None:
    devices = list(dict.fromkeys(each.device for each in tensors))
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{devices[0]} and {devices[1]}!"
        )
    if not tensors[0].is_cuda:
        raise RuntimeError(f"argument 0: expected a CUDA device but found {devices[0]}")


def _common_type(tensors: Sequence[Tensor]) -> torch.dtype:
    """A tensor with no dimensions counts only if its kind of number is the higher."""

    def promoted(shape: tuple[int, ...]) -> Tensor:
        types = (each.dtype for each in tensors if bool(each.shape) == bool(shape))
        dtype = functools.reduce(torch.promote_types, types, torch.bool)
        return torch.empty(shape, dtype=dtype, device="cpu")

    return torch.result_type(promoted((0,)), promoted(()))


def _scalar(value: complex) -> Tensor:
    is_real = isinstance(value, float)
    dtype = torch.double if is_real else torch.cdouble if isinstance(value, complex) else None
    return torch.tensor(value, dtype=dtype, device="cpu")


def _source(
    code: str,
    name: str,
    returns_by_reference: bool,
    inputs: list[Tensor],
    scalars: list[Tensor],
    outputs: list[Tensor],
) -> str:
    operands = [*inputs, *scalars, *outputs]
    elements = [
        f"(({_CPP_TYPES[each.dtype]}*)data[{place}])[{'i' if each.is_cuda else 0}]"
        for place, each in enumerate(operands)
    ]
    target = "" if returns_by_reference else f"{elements.pop()} = "
    call = f"{target}{name}<{_CPP_TYPES[inputs[0].dtype]}>({', '.join(elements)})"
    header = "#include <complex>" if any(each.is_complex() for each in operands) else ""  # slow
    return f"""{header}{_PRELUDE}{code}
extern "C" void fastci_launch(int64_t count, void** data) {{
  for (int64_t i = 0; i < count; i++) {call};
}}
"""


@functools.cache
def _compiled(source: str) -> Callable[..., object]:
    try:
        return ctypes.CDLL(str(compiler.kernel_path(source))).fastci_launch
    except compiler.SourceRejected as error:  # it may use what only CUDA has
        raise NotImplementedError(
            f"This needs a real GPU: a jiterator's kernel does not compile for the host\n{error}"
        ) from None
