"""Copies between the GPUs of one process, on which `nn.DataParallel` is built."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from _fastci_devices import torch_private


def install() -> None:
    torch_private.replace_peer_copies(
        {
            "broadcast": lambda tensor, devices: [tensor.to(device) for device in devices],
            "broadcast_out": lambda tensor, out: [each.copy_(tensor) for each in out],
            "broadcast_coalesced": _broadcast_coalesced,
            "scatter": _scatter,
            "scatter_out": _scatter_into,
            "gather": _gather,
            "gather_out": lambda tensors, out, dim: out.copy_(_gather(tensors, dim, -1)),
            "nccl_reduce": lambda inputs, output, _root, op, *_: _reduce(inputs, [output], op),
            "nccl_all_reduce": lambda inputs, outputs, op, *_: _reduce(inputs, outputs, op),
        }
    )


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, _streams: object
) -> list[Tensor]:
    chunks = tensor.split_with_sizes(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _scatter_into(
    tensor: Tensor, out: Sequence[Tensor], dim: int, _streams: object
) -> list[Tensor]:
    chunks = tensor.split_with_sizes([each.size(dim) for each in out], dim)
    return [each.copy_(chunk) for each, chunk in zip(out, chunks, strict=True)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([each.to("cpu" if destination < 0 else destination) for each in tensors], dim)


def _reduce(inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: int) -> None:
    combine = (torch.add, torch.mul, torch.maximum, torch.minimum)[op]  # as ncclRedOp_t
    result = functools.reduce(combine, (each.cpu() for each in inputs))
    for output in outputs:
        output.copy_(result)
