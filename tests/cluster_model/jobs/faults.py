"""Jobs with a bug. The line that a diagnosis should point at ends in `# kind [ranks]`.

On the `def` line, that says that no line is to blame.
"""

import os
import signal
import time

import torch
import torch.distributed as dist
from scenarios import connected, join, scenario, two_groups
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def ones(count=4, dtype=None):
    return torch.ones(count, dtype=dtype, device="cuda")


@scenario(4)
def collective_under_a_rank_check(rank):
    if rank == 0:
        dist.all_reduce(ones())  # hang [1, 2, 3]


@scenario(4)
def one_rank_skips_a_call_like_the_next(rank):
    dist.all_reduce(ones())
    if rank != 2:
        dist.all_reduce(ones())  # hang [2]
    dist.all_reduce(ones())


@scenario(3)
def a_skipped_call_shows_only_at_a_later_barrier(rank):
    if rank != 2:
        dist.all_reduce(ones())  # mismatch [2]
    dist.all_reduce(ones())
    dist.barrier()


def reduced(operation):
    dist.all_reduce(value := ones(1), operation)
    return value.item()


def log_metrics():
    return reduced(dist.ReduceOp.SUM), reduced(dist.ReduceOp.MAX)


@scenario(2)
def a_stray_scalar_shows_only_where_a_sum_meets_a_maximum(rank):
    for step in range(3):
        if (rank, step) == (0, 1):
            reduced(dist.ReduceOp.SUM)  # mismatch [0, 1]
        if rank == 0:
            dist.broadcast(ones(), 0) if step != 1 else None
        else:
            dist.broadcast(ones(), 0) if step != 1 else None
        log_metrics()


@scenario(2)
def a_stray_call_shows_only_in_another_group(rank):
    other = connected(dist.new_group())
    if rank == 1:
        dist.all_reduce(ones())  # deadlock [0, 1]
    dist.all_reduce(ones())
    dist.barrier(other)


@scenario(3)
def one_rank_runs_out_of_batches(rank):
    model = DistributedDataParallel(nn.Linear(4, 2).cuda())
    for _ in range(2 if rank == 1 else 3):
        model(ones()).sum().backward()  # hang [1]


@scenario(3)
def one_rank_adds_a_call_inside_a_loop(rank):
    for step in range(3):
        dist.all_reduce(ones())
        if (rank, step) == (1, 1):
            dist.barrier()  # mismatch [1]


@scenario(3)
def a_chain_of_waits_crosses_groups(rank):
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 1:
        dist.all_reduce(ones(), group=second)  # hang [2]
    if rank < 2:
        dist.all_reduce(ones(), group=first)


@scenario(2)
def an_unmatched_call_is_never_waited_for(rank):
    if rank == 0:
        dist.all_reduce(ones(), async_op=True)  # hang [1]


@scenario(2)
def nobody_sends(rank):
    if rank == 0:
        dist.recv(ones(), 1)  # hang [1]


@scenario(2, backend=None)
def a_rank_returns_before_joining_by_file(rank):
    if rank == 0:
        join(rank)
        dist.barrier()  # hang [1]


@scenario(2, backend=None)
def a_rank_returns_before_joining_by_tcp(rank):
    if rank == 1:
        dist.init_process_group("nccl", rank=rank)  # hang [0]


@scenario(2, backend="gloo")
def an_nccl_group_hangs_in_a_gloo_world(rank):
    group = dist.new_group(backend="nccl")
    if rank == 0:
        dist.all_reduce(ones(), group=group)  # hang [1]


@scenario(3)
def sizes_differ(rank):
    dist.all_reduce(ones(2 if rank == 1 else 4))  # mismatch [1]


@scenario(2)
def types_differ_with_no_majority(rank):
    dist.all_reduce(ones(dtype=torch.int32 if rank else torch.float32))  # mismatch [0, 1]


@scenario(3)
def roots_differ(rank):
    dist.broadcast(ones(), 2 if rank == 2 else 0)  # mismatch [2]


@scenario(3)
def reductions_differ(rank):
    dist.all_reduce(ones(), dist.ReduceOp.SUM if rank else dist.ReduceOp.MAX)  # mismatch [0]


@scenario(3)
def one_rank_expects_too_much_of_an_all_to_all(rank):
    dist.all_to_all_single(ones(6 if rank == 1 else 3), ones(3))  # mismatch [1]


@scenario(2)
def a_receive_is_too_small(rank):
    dist.recv(ones(2), 0) if rank else dist.send(ones(4), 1)  # mismatch [0, 1]


@scenario(3)
def two_ranks_receive_first_and_a_third_waits_for_them(rank):
    if rank < 2:
        dist.recv(ones(), 1 - rank)  # deadlock [0, 1]
    dist.barrier()


@scenario(2)
def groups_are_used_in_opposite_orders(rank):
    groups = two_groups()
    for group in reversed(groups) if rank else groups:
        dist.all_reduce(ones(), group=group)  # deadlock [0, 1]


@scenario(2)
def a_result_is_used_between_groups_in_opposite_orders(rank):
    groups, total = two_groups(), ones()
    for group in reversed(groups) if rank else groups:
        dist.all_reduce(total, group=group)  # deadlock [0, 1]
        total /= 2
    assert total.tolist() == [1] * 4


@scenario(2)
def one_buffer_is_queued_twice_before_a_deadlock(rank):
    groups, total = two_groups(), ones()
    dist.all_reduce(total, group=groups[rank], async_op=True)  # deadlock [0, 1]
    dist.all_reduce(total, group=groups[rank])
    dist.all_reduce(total, group=groups[1 - rank])


@scenario(2)
def a_second_stream_waits_for_the_first(rank):
    groups, side = two_groups(), torch.cuda.Stream()
    dist.all_reduce(ones(), group=groups[rank])  # deadlock [0, 1]
    side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        dist.all_reduce(ones(), group=groups[1 - rank])


@scenario(2)
def futures_are_waited_for_in_opposite_orders(rank):
    groups = two_groups()
    for group in reversed(groups) if rank else groups:
        dist.all_reduce(ones(), group=group, async_op=True).get_future().wait()  # deadlock [0, 1]


@scenario(3)
def a_chain_of_waits_passes_through_gloo(rank):
    gloo, nccl = dist.new_group([1, 2], backend="gloo"), dist.new_group([0, 1])
    if rank == 1:
        dist.barrier(gloo)  # hang [2]
    if rank < 2:
        dist.all_reduce(ones(), group=nccl)


@scenario(3)
def one_rank_waits_in_gloo_for_others_that_need_a_result(rank):
    gloo, total = dist.new_group(backend="gloo"), ones()
    connected()
    if rank:
        dist.all_reduce(total)
        total.div_(3).sum().item()
    dist.barrier(gloo)  # deadlock [0, 1, 2]


@scenario(2)
def gloo_groups_are_used_in_opposite_orders(rank):
    groups = [dist.new_group(backend="gloo"), dist.new_group(backend="gloo")]
    try:
        dist.barrier(groups[rank])  # deadlock [0, 1]
    finally:
        dist.destroy_process_group()


@scenario(3)
def a_chain_of_waits_passes_through_the_store(rank):
    store, pair = dist.FileStore(f"{os.environ['FOLDER']}/own"), dist.new_group([0, 1])
    if rank == 1:
        store.get("address")  # hang [2]
    if rank < 2:
        dist.all_reduce(ones(), group=pair)


@scenario(2, backend=None)
def a_key_is_set_only_after_a_barrier(rank):
    join(rank, store="tcp")
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["ready"])  # deadlock [0, 1]
    dist.barrier()
    store.set("ready", "")


@scenario(3)
def a_rank_raises_before_it_sets_a_key(rank):
    if rank == 2:
        raise ValueError("no such file")  # crash [2]
    if rank == 1:
        dist.distributed_c10d._get_default_store().wait(["ready"])
    dist.barrier()


@scenario(2)
def a_result_is_read_before_its_wait(rank):
    total = ones()
    work = dist.all_reduce(total, async_op=True)
    total[1:].sum()  # race [0, 1]
    work.wait()


@scenario(2)
def a_result_is_copied_before_its_wait(rank):
    total = ones()
    work = dist.all_reduce(total, async_op=True)
    total.cpu()
    total.cpu().sum()  # race [0, 1]
    work.wait()


@scenario(2)
def a_buffer_is_overwritten_while_it_is_sent(rank):
    buffer = ones()
    work = dist.irecv(buffer, 0) if rank else dist.isend(buffer, 1)
    if rank == 0:
        buffer.zero_()  # race [0]
    work.wait()


@scenario(3)
def a_rank_raises_before_the_others_arrive(rank):
    if rank == 1:
        raise ValueError("bad batch")  # crash [1]
    time.sleep(0.3)
    dist.barrier()


@scenario(2)
def a_rank_raises_and_cleans_up(rank):
    try:
        if rank == 1:
            raise ValueError("bad batch")  # crash [1]
        dist.all_reduce(ones())
    finally:
        dist.destroy_process_group()


@scenario(2)
def a_rank_raises_into_a_final_barrier(rank):
    try:
        if rank == 1:
            raise ValueError("bad batch")  # crash [1]
        dist.all_reduce(ones())
    finally:
        dist.barrier()


@scenario(2, backend=None)
def a_rank_raises_before_joining(rank):
    joined = f"{os.environ['FOLDER']}/joined"
    if rank == 1:
        while not os.path.exists(joined):
            time.sleep(0.01)
        raise ValueError("no such file")  # crash [1]
    join(rank)
    os.mkdir(joined)
    dist.barrier()


@scenario(2)
def a_rank_is_killed_while_another_waits(rank):
    group = connected(dist.new_group())
    if rank == 0:
        work = dist.all_reduce(ones(), group=group, async_op=True)  # crash [1]
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    work.wait()


@scenario(2)
def a_rank_is_killed_while_another_computes(rank):  # crash [1]
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)
