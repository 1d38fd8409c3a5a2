"""Stands in for ProcessGroupNCCL: passes the operations of `csrc/nccl.h` to this rank's world."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import native
from _fastci_devices.cuda import runtime
from _fastci_devices.distributed import injection, lifecycle, payload, routing, trees, world
from _fastci_devices.distributed.buffers import Buffers
from _fastci_devices.distributed.communicators import Communicator, Communicators
from _fastci_devices.distributed.work import Lane, Work
from _fastci_devices.distributed.world import World


@dataclass
class _Group:
    world: World
    members: list[int]  # their ranks in the world
    rank: int  # within the group
    communicators: Communicators
    batch_device: int | None = None
    on_trees: int = 0  # how many of its collectives have moved along them

    def connect(self, communicator: Communicator, device: int, **call: object) -> None:
        if len(communicator.members) > 1:
            self.world.connect(
                group=f"{communicator.name}/connect",
                members=communicator.members,
                device=runtime.visible()[device],
                **call,
            )


_groups: list[_Group] = []
_splits: Counter[object] = Counter()  # by world and members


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
        name, members = getattr(options, "group_name", ""), members or [*range(size)]
        timeout = getattr(options, "_timeout", None) or cls.Options._timeout
        joined.create_group(name, members, timeout.total_seconds(), "nccl")
        injection.watch_steps()
        _groups.append(_Group(joined, members, rank, Communicators(name, members, rank)))
        number = len(_groups) - 1
        return torch_private.make_backend(
            store, rank, size, lambda name: native.library.fastci_add_backend(name.encode(), number)
        )


def install() -> None:
    native.serve(
        "issue(int group, str name, Tensor[] inputs, Tensor[] outputs, int? peer, int? op, "
        "float? factor, int? place_in_batch) -> int",
        _issue,
    )
    native.serve("wait(int group, int[] works, str waiter) -> bool", _wait)
    native.serve("abort(int group) -> ()", _abort)
    native.serve("touch(int work, bool surely) -> ()", _touch)
    torch_private.replace_nccl(ProcessGroupNCCL)
    torch_private.wrap_distributed("split_group", _by_new_group)
    torch_private.wrap_distributed("_new_process_group_helper", _binding)


def _binding(create: Callable[..., object]) -> Callable[..., object]:
    """With `device_id`, a group connects as it is made."""
    names = tuple(inspect.signature(create).parameters)

    @functools.wraps(create)
    def create_and_bind(*arguments: Any, **options: Any) -> object:
        device = dict(zip(names, arguments, strict=False), **options).get("device_id")
        before, made = len(_groups), create(*arguments, **options)
        if device is not None and device.type == "cuda":
            for group in _groups[before:]:
                _bind(group, device.index)
        return made

    return create_and_bind


def _bind(group: _Group, device: int) -> None:
    if getattr(dist.group.WORLD, "bound_device_id", None):
        # It is split from the default group, so its ranks find each other by their list alone.
        _splits[key := (group.world, *group.members)] += 1
        group.communicators.name = f"split {_splits[key]} of {group.members}"
    call = "new_group" if dist.is_initialized() else "init_process_group"
    group.communicators.bound = device
    group.communicators.get(device, None, lambda new: group.connect(new, device, name=call))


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
    place_in_batch: int | None,
) -> int:
    group = _groups[number]
    members, size = group.members, len(group.members)
    if peer is not None and not 0 <= peer < size:
        raise ValueError(f"invalid rank {peer} for {name} in a group of {size}")
    reduction = None if op is None else payload.REDUCTIONS[op]
    for tensor in inputs + outputs:
        payload.check(tensor, reduction)
    device = _device_of(group, outputs if name == "scatter" else inputs or outputs, place_in_batch)
    gpu = runtime.visible()[device]
    injection.before_operation(group.world, gpu)
    buffers = Buffers.of(name, inputs, outputs, size, peer if peer == group.rank else None)
    name, inputs, outputs = name.removesuffix("_single"), buffers.inputs, buffers.outputs
    route = routing.route(name, inputs, outputs, group.rank, size, peer or 0)

    fields: dict[str, object] = {"name": name, "members": members}
    call, arguments, is_transfer = name, [route.arguments, reduction], name in ("send", "recv")
    if is_transfer and peer is not None:
        ends = [members[group.rank], members[peer]]
        fields["members"] = ends if name == "send" else ends[::-1]
        call = f"{name} {'to' if name == 'send' else 'from'} rank {members[peer]}"
    elif peer is not None:
        fields["root"] = members[peer]
        arguments.append(f"root {members[peer]}")
    elif name == "all_to_all":
        fields["sent"] = [tensor.numel() for tensor in inputs]
        fields["expected"] = [tensor.numel() for tensor in outputs]
    described = ", ".join(filter(None, arguments))
    is_batched = place_in_batch is not None
    communicator = group.communicators.get(
        device,
        peer if is_transfer and not is_batched else None,
        lambda new: group.connect(
            new, device, name=call, arguments=described, is_batched=is_batched
        ),
    )
    fields |= {"group": communicator.name, "arguments": described, "device": gpu}
    fields["bytes"] = route.size

    receives = {members[source]: tensor for source, tensor in route.receives.items()}
    lane, reads = Lane(number, communicator), list(route.sends.values())
    work = Work(lane, reads, receives, reduction, None if name == "barrier" else device)
    if trees.can_carry(name, size, inputs + outputs):
        group.on_trees += 1
        on_trees = fields | {"group": f"{communicator.name}/trees/{group.on_trees}"}
        moved = inputs, outputs if receives else []
        work.tree = trees.Tree(
            group.world.relay, on_trees, members[group.rank], *moved, reduction, factor
        )
    fields |= {"layouts": list(buffers.layouts), "is_garbled": buffers.is_garbled}
    sends = {members[to]: tensor for to, tensor in route.sends.items()}
    ahead = communicator.ahead(is_transfer=is_transfer, continues_batch=bool(place_in_batch))
    issued = group.world.issue(work, sends, factor, ahead, is_batched=is_batched, **fields)
    communicator.enqueue(issued, name, peer, route.size)
    return issued


def _device_of(group: _Group, tensors: list[Tensor], place_in_batch: int | None) -> int:
    device = tensors[0].get_device() if tensors else group.communicators.device_for_barrier()
    if place_in_batch and device != group.batch_device:
        raise RuntimeError("Expecting one tensor only but got multiple (a batch on several GPUs)")
    group.batch_device = device
    return device


def _wait(number: int, works: list[int], waiter: str) -> bool:
    return all([_groups[number].world.finish(work, waiter) for work in works])  # noqa: C419


def _abort(number: int) -> None:
    _groups[number].world.abandon(number)


def _touch(work: int, surely: bool) -> None:
    for joined in world.joined:
        joined.note_touch(work, surely)
