"""Shows the hub who waits for whom in the gloo groups of a job that runs on NCCL."""

from __future__ import annotations

import torch.distributed as dist

from _fastci_devices import lifecycle, native, torch_private
from _fastci_devices.member import SHORTEST_TIME_OUT

_NAMES = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
}
_time_outs: dict[int, float] = {}  # by work, until it is waited for


def install() -> None:
    native.serve(
        "gloo_issue(__torch__.torch.classes.c10d.ProcessGroup group, bool is_cuda, str operator, "
        "int peer, int tag, int milliseconds) -> int?",
        _issue,
    )
    native.serve("gloo_wait(int work, int milliseconds) -> ()", _wait)


def _issue(
    boxed: object, is_cuda: bool, operator: str, peer: int, tag: int, milliseconds: int
) -> int | None:
    world = lifecycle.nccl_world()
    group = world and torch_private.gloo_group(boxed, is_cuda)
    name = operator.removeprefix("c10d::").strip("_")
    # After a receive from any source, later ones seem matched too soon: their rank only looks busy.
    if not world or not group or name == "recv_any_source":
        return None
    name = next((ours for theirs, ours in _NAMES.items() if name.startswith(theirs)), name)
    group_name, members, seconds = group
    own, other = dist.get_rank(), members[peer]
    number = world.announce(
        name=name,
        backend="gloo",
        group=f"{group_name}/gloo/{tag}",
        members={"send": [own, other], "recv": [other, own]}.get(name, members),
        arguments=f"root {other}" if name in ("broadcast", "gather", "reduce", "scatter") else "",
        needs=_needs(name, members, own, other),
    )
    _time_outs[number] = milliseconds / 1000 if milliseconds > 0 else seconds
    return number


def _needs(name: str, members: list[int], own: int, root: int) -> list[int] | None:
    """Those without whom the call surely cannot end, if that is not everyone."""
    if name == "send":  # its receiver may take it from any source
        return []
    if name == "broadcast" and own == root:  # the first child in gloo's tree
        return [members[(members.index(own) + 1) % len(members)]]
    return [root] if name in ("broadcast", "gather", "scatter") and own != root else None


def _wait(number: int, milliseconds: int) -> None:
    """Gloo's own wait follows, and is short."""
    seconds = min(_time_outs.pop(number), milliseconds / 1000 or float("inf"))
    if (world := lifecycle.nccl_world()) and seconds >= SHORTEST_TIME_OUT:
        world.await_peers(number, seconds)
