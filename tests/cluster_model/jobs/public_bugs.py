"""Bugs that other projects had, rebuilt small. They are marked as in `faults.py`."""

import math

import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel


def batch(rows=2):
    return torch.ones(rows, 4, device="cuda")


def layer():
    return nn.Linear(4, 4, device="cuda")


@scenario(3)
def verl_5511(rank):
    """Each rank counts its micro-batches from its own tokens."""
    model, tokens = FullyShardedDataParallel(layer()), [190, 180, 60][rank]
    for _ in range(math.ceil(tokens / 100)):
        loss = model(batch()).sum()  # mismatch [2]
        loss.backward()
    model.clip_grad_norm_(1.0)


@scenario(3)
def torchtitan_1618(rank):
    """Validation reads to the end of a data set that does not divide between the ranks."""
    model = fully_shard(layer(), reshard_after_forward=True)
    with torch.no_grad():
        losses = [model(row).sum() for row in batch(5)[rank::3]]  # mismatch [2]
    dist.all_reduce(torch.stack(losses).mean())


@scenario(3)
def deepspeed_5008(rank):
    """Gradients are reduce-scattered from hooks, which do not fire for an expert with no token."""

    def keep_own_shard(weight):
        shard = weight.grad.new_empty(1, 4)
        dist.reduce_scatter(shard, list(weight.grad.chunk(3)))  # hang [1]

    experts = [nn.Linear(4, 3, bias=False, device="cuda") for _ in range(2)]
    for expert in experts:
        expert.weight.register_post_accumulate_grad_hook(keep_own_shard)
    routes = [0, 0] if rank == 1 else [0, 1]
    sum(experts[to](token).sum() for to, token in zip(routes, batch(), strict=True)).backward()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = layer(), layer()

    def forward(self, x, has_image):
        return self.text(x) + (self.image(x) if has_image else 0)


@scenario(3)
def pytorch_170667(rank):
    """FSDP2 reduce-scatters only the parameters that got a gradient."""
    loss = fully_shard(TwoHeads())(batch(), has_image=rank != 1).sum()
    loss.backward()  # mismatch [1]


@scenario(2)
def pytorch_172668(rank):
    """Two interleaved pipeline stages each send before they receive."""
    stage, received = layer(), batch()
    dist.isend(stage(batch()).detach(), 1 - rank).wait()  # deadlock [0, 1]
    dist.irecv(received, 1 - rank).wait()
    print(stage(received).sum().item())


@scenario(2)
def megatron_4047(rank):
    """An activation is freed while it is being sent. The free list plays the allocator's part."""
    output, free = batch(), []
    work = dist.irecv(output, 0) if rank else dist.isend(output, 1)
    if rank == 0:
        free.append(output.data)
        output.data = output.new_empty(1)
        torch.mul(batch(), 2, out=free.pop())  # race [0]
    work.wait()


@scenario(4)
def megatron_7546(rank):
    """Each rank creates only the group of its own pipeline's first and last stage."""
    pipeline, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    stages = dist.get_process_group_ranks(pipeline)
    embedding = dist.new_group([stages[0], stages[-1]])  # mismatch [0, 1, 2, 3]
    dist.all_reduce(batch() * rank, group=embedding)


@scenario(3)
def lightning_19106(rank):
    """Each logged key is averaged over the ranks, and one of them has a key fewer."""
    metrics = {"loss": 1.0} if rank == 2 else {"loss": 1.0, "rare_class": 0.5}
    for value in metrics.values():
        dist.all_reduce(torch.tensor(value, device="cuda"), dist.ReduceOp.AVG)  # mismatch [2]
    dist.broadcast_object_list(["checkpoint.pt"])


@scenario(3)
def megatron_3401(rank):
    """A stage with no experts sizes the tracker of their losses without the extra layer."""
    tracker = torch.zeros(14 if rank == 0 else 15, device="cuda")
    dist.all_reduce(tracker)  # mismatch [0]


@scenario(3)
def transformers_7365(rank):
    """Only the rank that saves the model asks the others how much they have computed."""
    DistributedDataParallel(layer())(batch()).sum().backward()
    if rank == 0:
        dist.all_gather([batch() for _ in range(3)], batch())  # hang [1, 2]


@scenario(3)
def trl_3933(rank):
    """The entropies of the tokens that are not padding are gathered, unpadded."""
    entropies = batch()[:, : 2 if rank == 1 else 3].flatten()
    dist.all_gather([entropies.clone() for _ in range(3)], entropies)  # mismatch [1]
