"""An operation as a program asks for it, checked where it enters."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from cluster_model.fabric._plans import DIRECT, SCHEDULED
from forestcoll import Algorithm

Choice = Literal[Algorithm, "nccl"]

_OPERATIONS = (*SCHEDULED, *DIRECT, "barrier")
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "send_recv")


class Call(NamedTuple):
    """One operation among `gpus`, given by global index.

    `size` is the whole buffer in bytes, as nccl-tests counts it. `root` defaults to the first of
    `gpus`, and is ignored by operations that have none. For `send_recv`, `gpus` is the sender and
    the receiver. The algorithm "nccl" is the faster of "ring" and "tree" at this size.
    """

    operation: str
    gpus: Sequence[int]
    size: float
    root: int | None = None
    algorithm: Choice = "forestcoll"


class Request(NamedTuple):
    """All that a plan depends on, in one spelling."""

    operation: str
    group: frozenset[int]
    root: int | None
    algorithm: Algorithm


def requests(call: Call) -> tuple[list[Request], float]:
    """The ways in which a call may run, and the bytes of its buffer."""
    operation, gpus, size, root, algorithm = call
    if operation not in _OPERATIONS:
        raise ValueError(f"unknown operation {operation!r}: use one of {_OPERATIONS}")
    if not size >= 0:
        raise ValueError(f"a buffer cannot hold {size} bytes")
    if not (group := frozenset(gpus)):
        raise ValueError(f"{operation} needs at least one GPU")
    if operation == "barrier":
        operation, size = "all_reduce", 0
    if operation not in _ROOTED:
        root = None
    elif root is None or operation == "send_recv":
        root = gpus[0]
    elif root not in group:
        raise ValueError(f"the root, GPU {root}, is not in the group {sorted(group)}")
    if operation == "send_recv" and len(group) > 2:
        raise ValueError(f"send_recv takes a sender and a receiver, not {sorted(group)}")
    return [
        Request(operation, group, root, each) for each in _algorithms(operation, algorithm)
    ], size


def _algorithms(operation: str, choice: Choice) -> tuple[Algorithm, ...]:
    if choice == "nccl":
        return ("ring", "tree") if operation == "all_reduce" else ("ring",)
    if choice not in get_args(Algorithm):
        raise ValueError(f"unknown algorithm {choice!r}: use one of {get_args(Choice)}")
    if choice == "tree" and operation in SCHEDULED and operation != "all_reduce":
        raise ValueError(f"the tree does all_reduce alone, not {operation}")
    return (choice,)
