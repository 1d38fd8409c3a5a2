"""What ProcessGroupNCCL refuses, and what it accepts although it looks alike."""

import copy

import pytest
import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close


def ones(*shape, **options):
    return torch.ones(shape or [4], **{"device": "cuda"} | options)


@scenario(2)
def two_ranks_on_one_gpu_are_refused():
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
        dist.all_reduce(ones(device="cuda:0"))
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
        dist.barrier(device_ids=[0])


@scenario(2, backend="bound")
def another_gpu_than_the_bound_one_is_refused(rank):
    for group in None, dist.new_group():
        with pytest.raises(dist.DistBackendError, match="not on device passed to init"):
            dist.all_reduce(ones(device=1 - rank), group=group)


@scenario()
def bad_tensors_are_refused():
    def coalesced(*tensors):
        return lambda: dist.group.WORLD.allreduce_coalesced(list(tensors))

    far = ones(device="cuda:1")
    batch = [dist.P2POp(dist.isend, ones(), 0), dist.P2POp(dist.irecv, far, 0)]
    refusals = [
        ("No backend type associated", lambda: dist.all_reduce(torch.ones(1))),
        ("must be contiguous", lambda: dist.all_reduce(ones()[::2])),
        ("must be contiguous", lambda: dist.all_gather_into_tensor(ones(3, 2), ones(2, 3).t())),
        ("P2P must be non-overlapping", lambda: dist.isend(ones()[::2], 0)),
        ("BAND", lambda: dist.all_reduce(ones().int(), dist.ReduceOp.BAND)),
        ("world_size times input", lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
        ("identical type", coalesced(ones(), ones().half())),
        ("on the same device", coalesced(ones(), far)),
        ("on the same device", lambda: dist.all_to_all([ones()], [far])),
        ("invalid tensor size", lambda: dist.gather(ones(), [ones(2, 2)])),
        ("Expecting one tensor only", lambda: dist.batch_isend_irecv(batch)),
    ]
    for words, call in refusals:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            call()
    dist.distributed_c10d._abort_process_group()  # half of the batch was issued


@scenario(2)
def strides_that_do_no_harm(rank):
    whole = torch.arange(12.0).view(2, 6).cuda()
    dist.all_gather(columns := list(torch.zeros_like(whole).chunk(2, 1)), whole[:, :3] + rank)
    assert_close(columns[1], whole[:, :3] + 1)
    dist.group.WORLD.allreduce_coalesced([transposed := whole.clone().t()]).wait()
    assert_close(transposed, 2 * whole.t())
    dist.recv(transposed, 0) if rank else dist.send(whole.t(), 1)
    assert_close(transposed, (2 - rank) * whole.t())
    dist.scatter(transposed, None if rank else [whole.t(), 3 * whole.t()])
    assert_close(transposed, (1 + 2 * rank) * whole.t())


@scenario(2, backend="bound")
def a_bound_group_matches_a_batch_with_a_plain_call(rank):
    value = ones() * rank
    if rank:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, value, 0)])[0].wait()
    else:
        dist.recv(value, 1)
    assert value.sum() == 4


@scenario(4, backend="bound")
def bound_groups_are_split_by_their_members(rank):
    dist.all_reduce(value := ones(1) * rank, group=dist.new_group([0, 1] if rank < 2 else [2, 3]))
    assert value == (1 if rank < 2 else 5)


def exchange(rank, size, sends_first):
    received = ones(1)
    calls = [
        (dist.irecv, received, (rank - 1) % size),
        (dist.isend, ones(1) * rank, (rank + 1) % size),
    ]
    for work in [call(*arguments) for call, *arguments in calls[:: -1 if sends_first else 1]]:
        work.wait()
    assert received == (rank - 1) % size


@scenario(4, backend="bound")
def even_stages_send_first_as_in_megatron(rank):
    exchange(rank, 4, sends_first=rank % 2 == 0)


@scenario(2)
def small_sends_are_buffered_once_the_ranks_are_connected(rank):
    exchange(rank, 2, sends_first=rank == 0)
    exchange(rank, 2, sends_first=True)


def pipelines_give_the_gradients_of_one_process(rank, size):
    torch.manual_seed(0)
    data = torch.randn(12, 4).cuda()
    for name, chunks in ("1F1B", 1), ("Interleaved1F1B", 2):
        alone = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size * chunks))).cuda()
        stages = [
            pipelining.PipelineStage(copy.deepcopy(alone[index]), index, len(alone), data.device)
            for index in range(rank, len(alone), size)
        ]
        kind = getattr(pipelining, f"Schedule{name}")
        schedule = kind(stages if chunks > 1 else stages[0], 6, loss_fn=nn.functional.mse_loss)
        schedule.step(*[data] * (rank == 0), target=data if rank == size - 1 else None)
        nn.functional.mse_loss(alone(data), data).backward()
        assert_close(stages[0].submod.weight.grad, alone[rank].weight.grad)


@scenario(2)
def pipelines_of_two_ranks(rank):
    pipelines_give_the_gradients_of_one_process(rank, 2)


@scenario(3, backend="bound")
def pipelines_on_a_bound_group(rank):
    pipelines_give_the_gradients_of_one_process(rank, 3)
