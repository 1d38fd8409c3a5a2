"""The collectives that can move along trees."""

import torch
import torch.distributed as dist
from collectives import (  # noqa: F401
    RANKS,
    all_gather_in_place,
    average,
    broadcast,
    large_buffers,
    other_types,
    reduce,
    reduce_scatter,
)
from scenarios import scenario


@scenario(RANKS)
def data_moves_while_a_host_does_not_wait(rank):
    work = dist.all_reduce(own := torch.ones(RANKS).cuda(), async_op=True)
    if rank != 1:
        work.wait()
    dist.barrier(dist.new_group())
    work.wait()
    assert own.tolist() == [RANKS] * RANKS


@scenario(RANKS)
def sizes_differ(rank):
    dist.all_reduce(torch.ones(4 if rank else 2).cuda())
