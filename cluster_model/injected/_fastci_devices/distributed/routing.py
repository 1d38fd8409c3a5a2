"""What each operation sends where. Ranks here are those within the group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Route(NamedTuple):
    sends: dict[int, Tensor]
    receives: dict[int, Tensor]  # a tensor that is listed for several ranks gets their reduction
    arguments: str  # what all ranks must agree on
    size: int  # in bytes, as nccl-tests counts it


def route(
    name: str, inputs: list[Tensor], outputs: list[Tensor], rank: int, size: int, peer: int
) -> Route:
    """`peer` is the root, or the other end of a transfer."""

    def everyone(tensors: list[Tensor]) -> dict[int, Tensor]:
        return dict.fromkeys(range(size), tensors[0])

    def one_each(tensors: list[Tensor], own: Tensor | None = None) -> dict[int, Tensor]:
        if len(tensors) != size:
            raise ValueError(f"{name} needs a list of {size} tensors, but got {len(tensors)}")
        if own is not None and describe([own]) != describe([tensors[rank]]):
            raise ValueError(
                f"{name} of {describe([own])} does not fit its place in the list, "
                f"which holds {describe([tensors[rank]])}"
            )
        return dict(enumerate(tensors))

    is_root = rank == peer
    match name:
        case "barrier":
            return Route({}, {}, "", 0)
        case "send":
            return Route({peer: inputs[0]}, {}, describe(inputs), _bytes(inputs))
        case "recv":
            return Route({}, {peer: outputs[0]}, describe(outputs), _bytes(outputs))
        case "all_reduce":
            return Route(everyone(inputs), everyone(outputs), describe(inputs), _bytes(inputs))
        case "reduce":
            receives = everyone(outputs) if is_root else {}
            return Route({peer: inputs[0]}, receives, describe(inputs), _bytes(inputs))
        case "broadcast":
            sends = {to: inputs[0] for to in range(size) if is_root and to != rank}
            receives = {} if is_root else {peer: outputs[0]}
            return Route(sends, receives, describe(inputs), _bytes(inputs))
        case "all_gather":
            receives = one_each(outputs, inputs[0])
            return Route(everyone(inputs), receives, describe(outputs), _bytes(outputs))
        case "reduce_scatter":
            sends = one_each(inputs, outputs[0])
            return Route(sends, everyone(outputs), describe(inputs), _bytes(inputs))
        case "gather":
            receives = one_each(outputs, inputs[0]) if is_root else {}
            arguments = describe(outputs if is_root else inputs)
            return Route({peer: inputs[0]}, receives, arguments, _bytes(inputs) * size)
        case "scatter":
            sends = one_each(inputs, outputs[0]) if is_root else {}
            arguments = describe(inputs if is_root else outputs)
            return Route(sends, {peer: outputs[0]}, arguments, _bytes(outputs) * size)
        case "all_to_all":  # sizes rightly differ between ranks, and are compared pair by pair
            dtypes = "/".join(sorted({_dtype(tensor) for tensor in inputs + outputs}))
            return Route(one_each(inputs), one_each(outputs), dtypes, _bytes(inputs))
    raise NotImplementedError(name)


def describe(tensors: Sequence[Tensor]) -> str:
    """As in "8 x float32". NCCL sees counts, never shapes."""
    parts = [f"{tensor.numel()} x {_dtype(tensor)}" for tensor in tensors]
    return parts[0] if len(set(parts)) == 1 else " + ".join(parts)


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
