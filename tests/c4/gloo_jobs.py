"""Runs each scenario on real gloo ranks, which dump their Flight Recorders into a folder of its name."""

import os
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

RANKS = 3
# Naming stack frames would otherwise import the compiler in every rank, for seconds.
vars(torch).pop("_inductor", None)
vars(torch).pop("__getattr__")


def healthy(rank, x):
    others = [x.clone() for _ in range(RANKS)]
    dist.broadcast(x.view(2, 3) if rank else x, 1)
    dist.gather(x, others if rank == 1 else None, 1)
    dist.scatter(x, others if rank == 1 else None, 1)
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank)
    dist.monitored_barrier()
    for members in [0, 1], [1, 2]:
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(x[: members[1]], group=group)
    dist.barrier()


def wrapped(rank, x):
    """Ranks 0 and 1 overwrite the world's entries, and rank 2 keeps them."""
    pair = dist.new_group([0, 1])
    dist.all_reduce(x)
    for _ in range(30 * (rank < 2)):
        dist.all_reduce(x, group=pair)


def second_world(rank, x):
    """Numbers start again, and only ranks 0 and 1 still hold the first world's."""
    dist.all_reduce(x)
    alone = dist.new_group([2])
    for _ in range(3):
        dist.all_reduce(x)
    for _ in range(30 * (rank == 2)):
        dist.all_reduce(x, group=alone)
    dist.destroy_process_group()
    join(rank, "second")
    dist.broadcast(x, 0)


def skips(rank, x):
    if rank != 1:
        dist.all_reduce(x)  # skips
    work = dist.all_reduce(x, async_op=True)
    if rank == 1:
        work.wait()


def times_out(rank, x):
    dist.all_reduce(x)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.1)
    if rank != 2:
        with suppress(RuntimeError):
            dist.group.WORLD.allreduce([x], options).wait()  # times_out


def differs(rank, x):
    if rank == 2:
        dist.broadcast(x, 0, async_op=True)  # differs
    else:
        dist.all_reduce(x, async_op=True)


def crosses(rank, x):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    if rank < 2:
        for group in groups:
            dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=groups[rank], async_op=True)  # crosses


def join(rank, name):
    dist.init_process_group("gloo", f"file://{Path(name).resolve()}", rank=rank, world_size=RANKS)


def run(scenario, rank):
    join(rank, "first")
    scenario(rank, torch.ones(6))
    Path(f"pickle/trace_{rank}").write_bytes(_dump_fr_trace())
    Path(f"json/rank_{rank}.json").write_bytes(_dump_fr_trace_json())
    store = dist.FileStore("done", -1)  # a rank that left would fail the others' operations
    store.set(str(rank), "")
    store.wait([str(each) for each in range(RANKS)])


for scenario in healthy, wrapped, second_world, skips, times_out, differs, crosses:
    folder = Path(sys.argv[1], scenario.__name__)
    for kind in "pickle", "json":
        (folder / kind).mkdir(parents=True)
    for rank in range(RANKS):
        if not os.fork():
            try:
                os.chdir(folder)
                run(scenario, rank)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    assert not any(os.wait()[1] for _ in range(RANKS))
