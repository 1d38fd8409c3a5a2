"""The kernels over lists of tensors that apex has, and that Transformer Engine and DeepSpeed copy.

Each takes a chunk size, a flag that it sets on overflow, and lists of equal length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries.use import require

Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, kernel: Callable[..., Any], flag: Tensor, lists: Lists, *more: object
    ) -> Any:
        return kernel(self.chunk_size, flag, lists, *more)


def scale(_: int, flag: Tensor, lists: Lists, factor: float | Tensor) -> None:
    for source, target in _rows(lists):
        _note_overflow(flag, source)
        target.copy_(
            source.float() * (factor.reshape(()) if isinstance(factor, Tensor) else factor)
        )


def l2norm(_: int, flag: Tensor, lists: Lists, per_tensor: bool = False) -> tuple[Tensor, Tensor]:
    norms = torch.stack([torch.linalg.vector_norm(each.float()) for (each,) in _rows(lists)])
    _note_overflow(flag, norms)
    return torch.linalg.vector_norm(norms).reshape(1), norms if per_tensor else norms[:0]


def adam(_: int, _flag: Tensor | None, lists: Lists, *settings: Any) -> None:
    for row in _rows(lists):
        adam_step(row, *settings)


def lion(_: int, _flag: Tensor, lists: Lists, *settings: Any) -> None:
    for row in _rows(lists):
        lion_step(row, *settings)


def adam_step(
    tensors: Sequence[Tensor],
    rate: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: int | Tensor,
    is_decoupled: int,
    corrects_bias: int,
    decay: float,
) -> None:
    """Of a gradient, a weight and two moments, and perhaps a master weight."""
    gradient, weight, first, second, *master = tensors
    first_share, second_share = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    value, gradient = _wide((*master, weight)[0]), _wide(gradient)
    if not is_decoupled:
        gradient = gradient + decay * value
    mean = beta1 * _wide(first) + (1 - beta1) * gradient
    square = beta2 * _wide(second) + (1 - beta2) * gradient * gradient
    update = mean / first_share / ((square / second_share).sqrt() + eps)
    value = value - rate * (update + decay * value if is_decoupled else update)
    for target, new in (
        (first, mean),
        (second, square),
        *((each, value) for each in (weight, *master)),
    ):
        target.copy_(new)


def lion_step(
    tensors: Sequence[Tensor], rate: float, beta1: float, beta2: float, _step: int, decay: float
) -> None:
    gradient, weight, moment = tensors
    direction = beta1 * _wide(moment) + (1 - beta1) * _wide(gradient)
    weight.copy_(_wide(weight) * (1 - rate * decay) - rate * torch.where(direction > 0, 1, -1))
    moment.copy_(beta2 * _wide(moment) + (1 - beta2) * _wide(gradient))


def _rows(lists: Lists) -> Iterator[tuple[Tensor, ...]]:
    """Flat, as the kernels see them. A write leaves no trace in autograd."""
    require(lists and lists[0], "tensor_lists[0].size() must be > 0")
    require(len({*map(len, lists)}) == 1, "Size mismatch among tensor lists")
    for row in zip(*lists, strict=True):
        for each in row:
            require(each.is_cuda, "expected input to be on cuda")
            require(
                each.device == lists[0][0].device,
                "A tensor was not on the same device as the first tensor",
            )
            require(
                each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last),
                "A tensor was not contiguous.",
            )
            require(each.numel() == row[0].numel(), "Size mismatch")
        yield tuple(each.data.as_strided((each.numel(),), (1,)) for each in row)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _note_overflow(flag: Tensor, values: Tensor) -> None:
    flag.masked_fill_(~values.isfinite().all(), 1)
