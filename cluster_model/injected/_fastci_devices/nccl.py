"""Stands in for ProcessGroupNCCL: passes the operations of `csrc/nccl.h` to this rank's world."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from _fastci_devices import (
    cuda,
    injection,
    lifecycle,
    native,
    payload,
    routing,
    torch_private,
    trees,
    world,
)
from _fastci_devices.work import Lane, Work
from _fastci_devices.world import World


@dataclass
class _Group:
    world: World
    name: str
    members: list[int]  # their ranks in the world
    rank: int  # within the group
    device: int | None = None  # the last one that it used
    on_trees: int = 0  # how many of its collectives have moved along them


_groups: list[_Group] = []


class _StandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return torch_private.is_nccl_backend(instance)


class ProcessGroupNCCL(metaclass=_StandIn):
    @dataclass
    class Options:
        is_high_priority_stream: bool = False
        config: SimpleNamespace = field(default_factory=SimpleNamespace)
        global_ranks_in_group: list[int] = field(default_factory=list)
        group_name: str = ""
        _timeout: timedelta = timedelta(minutes=10)

    def __new__(cls, store: object, rank: int, size: int, options: object = None) -> Any:
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        members = list(getattr(options, "global_ranks_in_group", ()))
        joined = lifecycle.world_of_group(store, rank, size, is_subgroup=bool(members))
        group = _Group(joined, getattr(options, "group_name", ""), members or [*range(size)], rank)
        timeout = getattr(options, "_timeout", None) or cls.Options._timeout
        joined.create_group(group.name, group.members, timeout.total_seconds())
        injection.watch_steps()
        _groups.append(group)
        number = len(_groups) - 1
        return torch_private.make_backend(
            store, rank, size, lambda name: native.library.fastci_add_backend(name.encode(), number)
        )


def install() -> None:
    native.serve(
        "issue(int group, str name, Tensor[] inputs, Tensor[] outputs, int? peer, int? op, "
        "float? factor, bool batched) -> int",
        _issue,
    )
    native.serve("wait(int group, int[] works, str waiter) -> bool", _wait)
    native.serve("abort(int group) -> ()", _abort)
    native.serve("touch(int work, bool surely) -> ()", _touch)
    torch_private.replace_nccl(ProcessGroupNCCL)
    torch_private.wrap_distributed("split_group", _by_new_group)


def _by_new_group(split: Callable[..., object]) -> Callable[..., object]:
    """Splitting a communicator is only a faster way to make one. DeviceMesh does it if it can."""

    @functools.wraps(split)
    def split_group(*arguments: object, **options: object) -> object:
        given = inspect.signature(split).bind(*arguments, **options).arguments
        world_group: Any = dist.group.WORLD
        parent, parts = given.get("parent_pg") or world_group, given.get("split_ranks")
        if not (parts and parent and world_group.bound_device_id and "nccl" in parent.name()):
            return split(*arguments, **options)
        members = dist.get_process_group_ranks(parent)
        own = next((part for part in parts if parent.rank() in part), None)
        if own is None:
            return None
        return dist.new_group(
            [members[rank] for rank in own],
            backend=given.get("backend") or dist.get_backend(parent),
            use_local_synchronization=True,
            timeout=given.get("timeout"),
            group_desc=given.get("group_desc"),
        )

    return split_group


def _issue(
    number: int,
    name: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    peer: int | None,
    op: int | None,
    factor: float | None,
    batched: bool,
) -> int:
    group = _groups[number]
    members, size = group.members, len(group.members)
    if peer is not None and not 0 <= peer < size:
        raise ValueError(f"invalid rank {peer} for {name} in a group of {size}")
    reduction = None if op is None else payload.REDUCTIONS[op]
    for tensor in inputs + outputs:
        payload.check(tensor, reduction)
        group.device = tensor.get_device()
    injection.before_operation(group.world, _gpu_of(group))
    route = routing.route(name, inputs, outputs, group.rank, size, peer or 0)

    fields: dict[str, object] = {"members": members}
    arguments = [route.arguments, reduction]
    lane = Lane(number)
    if name in ("send", "recv") and peer is not None:
        ends = [members[group.rank], members[peer]]
        fields["members"] = ends if name == "send" else ends[::-1]
        # NCCL gives each pair of ranks a stream of its own, except in a batch.
        lane = lane if batched else Lane(number, peer)
    elif peer is not None:
        fields["root"] = members[peer]
        arguments.append(f"root {members[peer]}")
    elif name == "all_to_all":
        fields["sent"] = [tensor.numel() for tensor in inputs]
        fields["expected"] = [tensor.numel() for tensor in outputs]

    receives = {members[source]: tensor for source, tensor in route.receives.items()}
    device = None if name == "barrier" else group.device
    work = Work(lane, list(route.sends.values()), receives, reduction, device)
    fields |= {"name": name, "group": group.name, "device": _gpu_of(group), "bytes": route.size}
    fields["arguments"] = ", ".join(filter(None, arguments))
    if trees.can_carry(name, size, inputs + outputs):
        group.on_trees += 1
        call = fields | {"group": f"{group.name}/trees/{group.on_trees}"}
        buffers = inputs, outputs if receives else []
        work.tree = trees.Tree(
            group.world.relay, call, members[group.rank], *buffers, reduction, factor
        )
    sends = {members[to]: tensor for to, tensor in route.sends.items()}
    return group.world.issue(work, sends, factor, **fields)


def _gpu_of(group: _Group) -> int:
    """Before the group has seen a tensor, guess as torch does for a barrier."""
    gpus = cuda.visible()
    guess = group.members[group.rank] % len(gpus)
    return gpus[guess if group.device is None else group.device]


def _wait(number: int, works: list[int], waiter: str) -> bool:
    return all([_groups[number].world.finish(work, waiter) for work in works])  # noqa: C419


def _abort(number: int) -> None:
    _groups[number].world.abandon(number)


def _touch(work: int, surely: bool) -> None:
    for joined in world.joined:
        joined.note_touch(work, surely)
