"""What NCCL sees of a tensor: an address and a count, whatever its strides."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # the shape, and its dimensions from the outermost


@dataclass
class Buffers:
    """The tensors of one call, as views whose elements are in the order in which they travel."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    layouts: set[Layout] = field(default_factory=set)  # right only if the other end's are the same
    is_garbled: bool = False  # torch does not check them, and NCCL would move the wrong values

    @classmethod
    def of(
        cls, name: str, inputs: list[Tensor], outputs: list[Tensor], size: int, own: int | None
    ) -> Buffers:
        """`own` is the place of the root in its list, if this rank is the root."""
        self = cls(inputs, outputs)
        match name:
            case "all_gather_single":
                self.inputs = [self._unchecked(inputs[0])]
                self.outputs = [*self._unchecked(outputs[0]).reshape(-1).tensor_split(size)]
            case "reduce_scatter_single":
                self.inputs = [*self._unchecked(inputs[0]).reshape(-1).tensor_split(size)]
                self.outputs = [self._unchecked(outputs[0])]
            case "all_gather" | "reduce_scatter":
                # torch copies a list of one shape through a buffer of its own.
                listed = outputs if name == "all_gather" else inputs
                if len({tensor.shape for tensor in listed}) > 1:
                    self.inputs = [*map(self._unchecked, inputs)]
                    self.outputs = [*map(self._unchecked, outputs)]
            case "scatter" if own is not None:  # the root copies its own share
                self.inputs = [t if at == own else self._raw(t) for at, t in enumerate(inputs)]
            case "gather" if own is not None:
                self.outputs = [t if at == own else self._raw(t) for at, t in enumerate(outputs)]
            case _:
                self.inputs, self.outputs = [*map(self._raw, inputs)], [*map(self._raw, outputs)]
        return self

    def _unchecked(self, tensor: Tensor) -> Tensor:
        form = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
        self.is_garbled |= not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=form))
        return self._in_memory_order(tensor)

    def _raw(self, tensor: Tensor) -> Tensor:
        long = [dim for dim, length in enumerate(tensor.shape) if length > 1]
        if len(long) > 1 and tensor.numel():
            order = _from_outermost(tensor, long)
            self.layouts.add((tuple(tensor.shape), tuple(order)))
        return self._in_memory_order(tensor)

    def _in_memory_order(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        view = tensor.permute(_from_outermost(tensor, range(tensor.dim())))
        self.is_garbled |= not view.is_contiguous()  # it has gaps, or overlaps itself
        return view


def _from_outermost(tensor: Tensor, dims: Iterable[int]) -> list[int]:
    return sorted(dims, key=tensor.stride().__getitem__, reverse=True)
