"""Shows the hub who waits for whom in a job's gloo groups. Gloo itself moves the data."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import native
from _fastci_devices.distributed import lifecycle, payload, routing
from _fastci_devices.hub.client import SHORTEST_TIME_OUT

_torch: Any = torch
_NAMES = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
}
_PIECEMEAL = "broadcast", "gather", "scatter"  # some ranks can finish before others come
_ROOTED = *_PIECEMEAL, "reduce"
_ALIKE = *_ROOTED, "all_gather", "all_reduce", "send", "recv"  # the ranks' own tensors must fit


class _Open(NamedTuple):
    group: weakref.ref[dist.ProcessGroup]
    seconds: float


_open: dict[int, _Open] = {}  # by work, until it is waited for
_listening: set[str] = set()  # where a receive from any source has left the order of sends unknown
_futures: dict[int, int] = {}  # work -> the thread that took its future


def install() -> None:
    native.serve(
        "gloo_issue(__torch__.torch.classes.c10d.ProcessGroup group, bool is_cuda, str operator, "
        "Tensor[] own, int? op, int peer, int tag, int milliseconds, bool blocks) -> int?",
        _issue,
    )
    native.serve("gloo_wait(int work, int milliseconds) -> ()", _wait)
    native.serve("gloo_future(int work) -> ()", _note_future)
    native.library.fastci_watch_gloo()
    torch_private.wrap_distributed("_new_process_group_helper", _awaiting_members)
    _torch._C.Future.wait = _awaiting_futures(_torch._C.Future.wait)


def _awaiting_members(create: Callable[..., object]) -> Callable[..., object]:
    """Gloo connects a group as it is made."""
    names = tuple(inspect.signature(create).parameters)

    @functools.wraps(create)
    def wait_and_create(*arguments: Any, **options: Any) -> object:
        given = dict(zip(names, arguments, strict=False), **options)  # `bind` is far slower
        rank, size, name = given["group_rank"], given["group_size"], given["group_name"]
        backend = given["backend"]
        is_member = rank is not None and "gloo" in str(_torch.distributed.BackendConfig(backend))
        if not (is_member and (world := lifecycle.world_of_gloo_group(given["store"], rank, size))):
            return create(*arguments, **options)
        members = list(given["global_ranks_in_group"] or range(size))
        seconds = given["timeout"].total_seconds()
        world.create_group(name, members, seconds, "gloo")
        call = "new_group" if dist.is_initialized() else "init_process_group"
        meeting = {"backend": "gloo", "group": f"{name}/gloo/connect", "members": members}
        number = world.announce((), name=call, connects=True, **meeting)
        if seconds < SHORTEST_TIME_OUT or os.environ.get("TORCH_GLOO_LAZY_INIT") == "1":
            return create(*arguments, **options)
        world.await_peers(number, seconds)
        made = create(*arguments, **options)
        # Ranks share few cores here, so one could close the group while another still connects.
        world.await_peers(world.announce((), name=call, connects=True, **meeting), seconds)
        return made

    return wait_and_create


def _issue(
    boxed: object,
    is_cuda: bool,
    operator: str,
    own: list[Tensor],
    op: int | None,
    peer: int,
    tag: int,
    milliseconds: int,
    blocks: bool,
) -> int | None:
    world = lifecycle.whole_world()
    found = world and torch_private.gloo_group(boxed, is_cuda)
    if not world or not found:
        return None
    group_name, members, seconds = found
    if not 0 <= peer < len(members):  # gloo refuses
        return None
    name = operator.removeprefix("c10d::").strip("_")
    name = next((ours for theirs, ours in _NAMES.items() if name.startswith(theirs)), name)
    rank, other = dist.get_rank(), members[peer]
    ends = {"send": [rank, other], "recv": [other, rank], "recv_any_source": [rank]}
    arguments = [
        routing.describe(own) if own and name in _ALIKE else None,
        None if op is None else payload.REDUCTIONS[op],
        f"root {other}" if name in _ROOTED else None,
    ]
    channel = f"{group_name}/gloo/{tag}"
    if name == "recv_any_source":
        _listening.add(channel)
    is_sized = name == "send" or (name == "recv" and channel not in _listening)
    number = world.announce(
        name=name,
        backend="gloo",
        group=channel,
        bytes=own[0].nbytes if is_sized and not own[0].is_sparse else 0,
        members=ends.get(name, members),
        arguments=", ".join(filter(None, arguments)),
        needs=_needs(name, members, rank, other),
    )
    group = _torch._C._distributed_c10d.ProcessGroup.unbox(boxed)
    _open[number] = _Open(weakref.ref(group), milliseconds / 1000 if milliseconds > 0 else seconds)
    if blocks and name not in _PIECEMEAL:
        _wait(number)  # so gloo never sees ranks that disagree
        return None
    return number


def _needs(name: str, members: list[int], rank: int, root: int) -> list[int] | None:
    """Those without whom the call cannot end, if that is not everyone."""
    if name == "broadcast":  # its ancestors and children in a binomial tree
        first = members.index(root)
        tree = members[first:] + members[:first]
        place, spans = tree.index(rank), [1 << bit for bit in range(len(tree).bit_length())]
        ancestors = {place % span for span in spans}
        children = {place + span for span in spans if place < span < len(tree) - place}
        return [tree[each] for each in ancestors | children]
    return [root] if name in ("gather", "scatter") and rank != root else None


def _wait(number: int, milliseconds: int = 0, waiter: str = "host") -> None:
    """Gloo's own wait follows, and is short."""
    _futures.pop(number, None)
    work, world = _open.pop(number, None), lifecycle.whole_world()
    if not work or not world:
        return
    seconds = min(work.seconds, milliseconds / 1000 or work.seconds)
    try:
        if seconds >= SHORTEST_TIME_OUT:
            world.await_peers(number, seconds, waiter=waiter)
    except dist.DistBackendError:
        # A group's destructor would wait for its operations, which cannot end.
        for each in work, *_open.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each.group()))
        raise


def _note_future(number: int) -> None:
    """DDP waits for its futures in C++, as the backward pass ends. This comes just before."""
    if _torch._C._current_graph_task_id() >= 0:
        _torch.autograd.Variable._execution_engine.queue_callback(lambda: _wait(number))
    elif number in _open:
        _futures[number] = threading.get_ident()


def _awaiting_futures(wait: Callable[[Any], object]) -> Callable[[Any], object]:
    @functools.wraps(wait)
    def watched_wait(future: Any) -> object:
        for number, thread in list(_futures.items()):
            # It may not depend on this one. Like a stream's wait, this one yields to a deadlock.
            if thread == threading.get_ident():
                _wait(number, waiter="stream")
        return wait(future)

    return watched_wait
