"""bfloat16 and float8, which NumPy lacks. The interpreter computes with their bits as integers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

tl: Any = import_module("triton.language")
np: Any = import_module("numpy")
_interpreter: Any = import_module("triton.runtime.interpreter")
_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_NAN = 0x7FC0


def correct(interpreter: Any) -> None:
    builder = interpreter.interpreter_builder
    for name in "binary_op", "ternary_op", "unary_op", "create_fma", "create_erf", "create_rsqrt":
        setattr(builder, name, _widening(getattr(builder, name)))
    builder.create_dot = _widening(builder.create_dot, keeps_result=True)
    builder.cast_impl = _casting(builder.cast_impl)
    builder.create_fp_to_fp = _casting(builder.create_fp_to_fp)
    builder.get_bf16 = lambda value: encoded([value], tl.bfloat16)
    builder.create_atomic_rmw = _adding(builder.create_atomic_rmw)
    reductions = (
        getattr(interpreter, "ReduceScanOpInterface", None) or interpreter.ReduceScanOpIneterface
    )
    reductions.apply = _reducing(reductions.apply)


def is_packed(handle: Any) -> bool:
    name = getattr(getattr(getattr(handle, "dtype", None), "scalar", None), "name", "")
    return (name == "bf16" or name in _FLOAT8) and handle.data.dtype.kind == "u"


def decoded(handle: Any) -> Any:
    """As float32, if it is packed."""
    if not is_packed(handle):
        return handle
    if (name := handle.dtype.scalar.name) == "bf16":
        values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    else:
        values = _values_of(name)[handle.data]
    return _interpreter.TensorHandle(values, tl.float32)


def encoded(values: Any, kind: Any, truncates: bool = False) -> Any:
    """Rounded to the nearest, and a tie to the even one. A float8 saturates, as on a GPU."""
    storage = _interpreter._get_np_dtype(kind)
    if storage.kind != "u" or not kind.is_floating():
        data = np.asarray(values).astype(storage)
    elif kind.name == "bf16":
        wide = np.ascontiguousarray(values, np.float32)
        bits = wide.view(np.uint32)
        bits = bits if truncates else bits + (0x7FFF + (bits >> 16 & 1))
        data = np.where(np.isnan(wide), _NAN, bits >> 16).astype(np.uint16)
    else:
        narrow, wide = _FLOAT8[kind.name], torch.from_numpy(np.array(values, np.float32))
        most = torch.finfo(narrow).max
        data = wide.clamp(-most, most).to(narrow).view(torch.uint8).numpy()
    return _interpreter.TensorHandle(data, kind)


@functools.cache
def _values_of(name: str) -> Any:
    return torch.arange(256, device="cpu").byte().view(_FLOAT8[name]).float().numpy()


def _widening(compute: Callable[..., Any], keeps_result: bool = False) -> Callable[..., Any]:
    def widened(*arguments: Any) -> Any:
        packed = next(filter(is_packed, arguments), None)
        if packed is None:
            return compute(*arguments)
        result = compute(*map(decoded, arguments))
        is_float = result.data.dtype.kind == "f" and not keeps_result
        return encoded(result.data, packed.dtype.scalar) if is_float else result

    return widened


def _casting(cast: Callable[..., Any]) -> Callable[..., Any]:
    def rightly(source: Any, target: Any, *rounding: object) -> Any:
        kind = target.scalar
        if not (is_packed(source) or kind.name == "bf16" or kind.name in _FLOAT8):
            return cast(source, target, *rounding)
        return encoded(decoded(source).data, kind, truncates="RTZ" in str(rounding))

    return rightly


def _adding(update: Callable[..., Any]) -> Callable[..., Any]:
    def atomically(operation: Any, pointers: Any, values: Any, mask: Any, *order: object) -> Any:
        if not is_packed(values):
            return update(operation, pointers, values, mask, *order)
        before, handle = np.zeros(pointers.data.shape, np.uint16), _interpreter.TensorHandle
        terms = np.broadcast_to(decoded(values).data, before.shape)
        for place in zip(*np.nonzero(np.broadcast_to(mask.data, before.shape)), strict=True):
            cell = np.asarray((ctypes.c_uint16 * 1).from_address(int(pointers.data[place])))
            before[place] = cell[0]
            cell[:] = encoded(
                decoded(handle(cell, tl.bfloat16)).data + terms[place], tl.bfloat16
            ).data
        return handle(before, tl.bfloat16)

    return atomically


def _reducing(apply: Callable[..., Any]) -> Callable[..., Any]:
    def widened(self: object, given: Any) -> Any:
        if not isinstance(given, tuple) or not any(is_packed(each.handle) for each in given):
            return apply(self, given)
        wide = tuple(each.to(tl.float32) if is_packed(each.handle) else each for each in given)
        results = apply(self, wide)
        pairs = zip(results if isinstance(results, tuple) else [results], given, strict=True)
        return tuple(result.to(each.dtype) for result, each in pairs)

    return widened
