"""Jobs that ProcessGroupNCCL hangs on, or gives wrong values. They are marked as in `faults.py`."""

import torch
import torch.distributed as dist
from scenarios import connected, scenario


def ones(*shape):
    return torch.ones(shape or [4], device="cuda")


@scenario(3, backend="bound")
def a_ring_of_plain_calls_shares_one_stream(rank):
    receive = dist.irecv(ones(), (rank - 1) % 3)  # deadlock [0, 1, 2]
    dist.isend(ones(), (rank + 1) % 3).wait()
    receive.wait()


@scenario(3)
def a_ring_of_plain_calls_connects_pair_by_pair(rank):
    receive = dist.irecv(ones(), (rank - 1) % 3)  # deadlock [0, 1, 2]
    dist.isend(ones(), (rank + 1) % 3).wait()
    receive.wait()


@scenario(2)
def both_ends_of_a_pair_send_first(rank):
    send = dist.isend(ones(), 1 - rank)  # deadlock [0, 1]
    dist.irecv(ones(), 1 - rank).wait()
    send.wait()


@scenario(2, backend="bound")
def a_receive_holds_up_a_later_collective(rank):
    if rank == 0:
        dist.irecv(ones(), 1)  # deadlock [0, 1]
    dist.barrier()
    if rank == 1:
        dist.send(ones(), 0)


@scenario(2)
def a_batched_send_meets_a_plain_receive(rank):
    connected()
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), 1)])[0].wait()  # deadlock [0, 1]
    else:
        dist.recv(ones(), 0)


@scenario(3)
def a_batch_of_two_ranks_is_the_first_use_of_a_group(rank):
    call = dist.P2POp(dist.irecv if rank else dist.isend, ones(), abs(1 - rank))
    if rank < 2:
        dist.batch_isend_irecv([call])[0].wait()  # hang [2]


@scenario(2)
def groups_are_first_used_in_opposite_orders(rank):
    groups, works = [dist.new_group(), dist.new_group()], []
    for group in reversed(groups) if rank else groups:
        works.append(dist.all_reduce(ones(), group=group, async_op=True))  # deadlock [0, 1]


@scenario(2, backend="bound")
def only_one_rank_makes_a_bound_group(rank):
    if rank == 0:
        dist.new_group()  # hang [1]


@scenario(2)
def one_rank_moves_to_another_gpu(rank):
    connected()
    dist.all_reduce(ones().to(2 * rank))  # deadlock [0, 1]


@scenario(2)
def columns_are_scattered(rank):
    columns = None if rank else list(ones(2, 4).chunk(2, 1))
    dist.scatter(ones(2, 2), columns)  # mismatch [0]


@scenario(2)
def columns_are_gathered(rank):
    columns = list(ones(2, 4).chunk(2, 1)) if rank else None
    dist.gather(ones(2, 2), columns, 1)  # mismatch [1]


@scenario(2)
def a_transposed_tensor_is_sent_to_a_contiguous_one(rank):
    dist.send(ones(2, 3).t(), 0) if rank else dist.recv(ones(3, 2), 1)  # mismatch [1]


@scenario(2)
def a_transposed_tensor_is_reduced_and_scattered():
    dist.reduce_scatter_tensor(ones(2, 3), ones(3, 4).t())  # mismatch [0, 1]
