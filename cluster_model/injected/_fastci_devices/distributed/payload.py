"""Turns tensors into buffers, and the buffers of one or several ranks into a tensor.

A small buffer holds the data, and passes through the hub. A large one names a file, which each
reader maps into memory.
"""

from __future__ import annotations

import ctypes
import functools
import io
import itertools
import mmap
import os
from collections.abc import Callable

import torch
from torch import Tensor

from _fastci_devices import settings

_LARGEST_INLINE = 1 << 16
_INLINE, _IN_FILE = b"i", b"f"  # a buffer's last byte
_numbers = itertools.count()
# In the order of c10d::ReduceOp.
REDUCTIONS = "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


def check(tensor: Tensor, reduction: str | None) -> None:
    """Refuse what NCCL refuses, in its words."""
    if tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
        name = "Short" if tensor.dtype == torch.int16 else tensor.dtype
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")
    if reduction and reduction not in _COMBINE:
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if reduction == "AVG" and tensor.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if reduction == "PREMUL_SUM" and not tensor.is_floating_point():
        raise TypeError("PreMulSum Data type must be half, float, or double")
    if reduction and tensor.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")


def on_host(tensor: Tensor, factor: float | None) -> Tensor:
    # A blocking copy would count as the host waiting for its stream.
    host = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor, non_blocking=True)
    return host if factor is None else host.mul_(factor)


def pack(tensor: Tensor, factor: float | None, readers: list[int]) -> bytes:
    host = on_host(tensor, factor)
    if not host.nbytes:
        return _INLINE
    data = (ctypes.c_char * host.nbytes).from_address(host.data_ptr())
    if host.nbytes <= _LARGEST_INLINE:
        return bytes(data) + _INLINE
    name = f"{settings.FOLDER}/{os.getpid()}-{next(_numbers)}"
    with io.FileIO(name, "w") as raw, io.BufferedWriter(raw) as file:
        file.write(data)
    for reader in readers:  # a link for each, so the file goes with the last
        os.link(name, f"{name}-{reader}")
    os.unlink(name)
    return os.fsencode(name) + _IN_FILE


def receive(buffer: bytes, reader: int) -> bytearray | mmap.mmap:
    if buffer.endswith(_INLINE):
        return bytearray(buffer[:-1])
    name = f"{os.fsdecode(buffer[:-1])}-{reader}"
    with io.FileIO(name) as file:
        os.unlink(name)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def unpack(contents: list[bytearray | mmap.mmap], reduction: str | None, into: Tensor) -> None:
    if not into.numel():
        return
    parts = [torch.frombuffer(content, dtype=into.dtype) for content in contents]
    # Rank by rank and in the tensor's own type: that rounds as NCCL does, and alike on every rank.
    value = functools.reduce(_COMBINE[reduction], parts) if reduction else parts[0]
    if reduction == "AVG":
        value = value.div(len(parts), rounding_mode=None if value.is_floating_point() else "trunc")
    fill(into, value)


def fill(tensor: Tensor, value: Tensor) -> None:
    tensor.copy_(value.view(tensor.shape))
