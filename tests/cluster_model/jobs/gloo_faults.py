"""Jobs on gloo alone with a bug. They are marked as in `faults.py`."""

from datetime import timedelta

import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@scenario(3, backend="gloo")
def gloo_is_called_under_a_rank_check(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1))  # hang [1, 2]


@scenario(3, backend="gloo")
def sizes_differ_on_gloo(rank):
    dist.all_reduce(torch.ones(2 if rank == 1 else 4))  # mismatch [1]


@scenario(2, backend="gloo")
def a_receive_is_too_small_on_gloo(rank):
    dist.recv(torch.ones(4), 0) if rank else dist.send(torch.ones(2), 1)
    dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(4), 1)  # mismatch [0, 1]


@scenario(2, backend="gloo")
def both_send_first_on_gloo(rank):
    dist.send(torch.ones(1), 1 - rank)  # deadlock [0, 1]
    dist.recv(torch.ones(1), 1 - rank)


@scenario(2, backend="gloo")
def gloo_itself_gives_up_on_a_rank(rank):
    if rank == 0:
        dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=1))  # hang [1]


@scenario(4, backend="gloo")
def a_leaf_misses_a_broadcast_on_gloo(rank):
    if rank != 3:
        dist.broadcast(torch.ones(1), 0)  # hang [3]


@scenario(3, backend="gloo")
def a_rank_of_ddp_runs_out_of_batches_on_gloo(rank):
    model = DistributedDataParallel(nn.Linear(4, 2))
    for _ in range(2 if rank == 1 else 3):
        model(torch.ones(4)).sum().backward()  # mismatch [1]
    dist.barrier()


@scenario(2, backend="gloo")
def a_future_of_gloo_is_never_completed(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()  # hang [1]


@scenario(2, backend="gloo")
def only_one_rank_makes_a_group_on_gloo(rank):
    if rank == 0:
        dist.new_group([0, 1])  # deadlock [0, 1]
    dist.monitored_barrier()


@scenario(4, backend="gloo")
def groups_clash_on_gloo(rank):
    dist.barrier(dist.new_group([0, 1] if rank < 2 else [2, 3]))  # mismatch [0, 1, 2, 3]


@scenario(2, backend=None)
def a_rank_never_joins_on_gloo(rank):
    if rank == 0:
        dist.init_process_group("gloo", rank=rank)  # hang [1]


@scenario(2, backend="gloo")
def a_rank_raises_on_gloo(rank):
    if rank == 1:
        raise ValueError("bad batch")  # crash [1]
    dist.barrier()
