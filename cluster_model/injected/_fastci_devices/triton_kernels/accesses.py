"""Checks each load and store of a launch against the memory of the tensors that it was given."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.build import native
from _fastci_devices.hub import frames
from _fastci_devices.training import findings
from _fastci_devices.triton_kernels.language import interpreter
from _fastci_devices.triton_kernels.numbers import np

_builder = interpreter.interpreter_builder


@dataclass
class _Memory:
    name: str  # of the first argument that has it
    tensor: Tensor
    start: int
    end: int
    used: dict[bool, tuple[int, int]] = field(default_factory=dict)  # by whether it was written

    def bytes_used(self, written: bool) -> Tensor:
        first, last = (each - self.start for each in self.used[written])
        with native.internal():
            view = torch.empty(0, dtype=torch.uint8, device=self.tensor.device)
            return view.set_(self.tensor.untyped_storage(), first, (last - first,), (1,))


class Accesses:
    """Of the launch in hand."""

    current: Accesses

    def __init__(self, kernel: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
        by_start: dict[int, _Memory] = {}
        for name, tensor in tensors:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
            by_start.setdefault(start, _Memory(name, tensor, start, start + storage.nbytes()))
        self._kernel, self._starts = kernel, sorted(filter(None, by_start))
        self._memories = [by_start[start] for start in self._starts]
        self.follows_pointers = False  # that it has read from memory, and that may lead anywhere
        self._has_reported = False
        _intercept()
        Accesses.current = self

    def used(self, written: bool) -> list[Tensor]:
        on_gpu = (each for each in self._memories if each.tensor.is_cuda)
        return [each.bytes_used(written) for each in on_gpu if written in each.used]

    def allowed(self, pointers: Any, mask: Any, writes: bool) -> Any:
        """The mask, without the elements that are out of bounds."""
        addresses = pointers.data
        active = np.broadcast_to(mask.data, addresses.shape).astype(bool, copy=False)
        wanted = addresses[active]
        if not wanted.size:
            return mask
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(wanted.min()), int(wanted.max()) + size
        memory = self._at(low)
        if memory and high <= memory.end:
            was = memory.used.get(writes, (low, high))
            memory.used[writes] = min(was[0], low), max(was[1], high)
            return mask
        inside = np.zeros_like(active)
        for each in self._memories:  # `tl.where` may choose between the pointers of two tensors
            if (here := active & (addresses >= each.start) & (addresses <= each.end - size)).any():
                self.allowed(pointers, interpreter.TensorHandle(here, mask.dtype), writes)
                inside |= here
        if self.follows_pointers and not inside.any():
            return mask
        if (stray := addresses[active & ~inside]).size:
            self._report(int(stray[0]), stray.size, writes)
        return interpreter.TensorHandle(inside, mask.dtype)

    def _at(self, address: int) -> _Memory | None:
        place = bisect_right(self._starts, address)
        return self._memories[place - 1] if place else None

    def _report(self, address: int, count: int, writes: bool) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        stack = traceback.walk_stack(sys._getframe())
        frame, line = next((f, n) for f, n in stack if _is_of_kernel(f))
        here, where = frames.here(), "outside every tensor that it was given"
        if not (here or "").endswith(f":{line}"):  # the kernel is a library's
            where += f", at line {line} of {frame.f_code.co_filename.rpartition('/')[2]}"
        if self._memories:
            near = min(self._memories, key=lambda m: max(m.start - address, address - m.end))
            item = near.tensor.element_size()
            where += (
                f". The first is element {(address - near.start) // item:,} of the "
                f"{(near.end - near.start) // item:,} in the memory of {near.name}"
            )
        deed = (
            f"ran the Triton kernel {self._kernel}, whose program {_builder.grid_idx} "
            f"{'stored' if writes else 'loaded'} {count:,} element{'s' * (count > 1)} {where}."
        )
        findings.report("out-of-bounds", here, deed)


def _is_of_kernel(frame: Any) -> bool:
    return type(frame.f_globals) is not dict and not frame.f_globals["__name__"].startswith(
        "triton."
    )


@functools.cache
def _intercept() -> None:
    for name, writes in ("masked_load", False), ("masked_store", True), ("atomic_rmw", True):
        setattr(_builder, f"create_{name}", _checking(f"create_{name}", writes))
    swap, to_pointer = _builder.create_atomic_cas, _builder.create_int_to_ptr

    def compare_and_swap(pointers: Any, expected: Any, *rest: object) -> Any:
        every = _builder.get_int1(True)
        is_inside = Accesses.current.allowed(pointers, every, writes=True).data.all()
        return swap(pointers, expected, *rest) if is_inside else expected

    def follow(*arguments: object) -> Any:
        Accesses.current.follows_pointers = True
        return to_pointer(*arguments)

    _builder.create_atomic_cas, _builder.create_int_to_ptr = compare_and_swap, follow


def _checking(name: str, writes: bool) -> Callable[..., Any]:
    access = getattr(_builder, name)
    names = list(inspect.signature(getattr(type(_builder), name)).parameters)[1:]
    pointers, mask = names.index("ptrs" if "ptrs" in names else "ptr"), names.index("mask")

    def checked(*given: Any, **options: object) -> Any:
        allowed = Accesses.current.allowed(given[pointers], given[mask], writes)
        return access(*given[:mask], allowed, *given[mask + 1 :], **options)

    return checked
