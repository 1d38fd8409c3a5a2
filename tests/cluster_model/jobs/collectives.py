"""Seeded random collectives. Every rank can compute every rank's input, and so the result."""

import functools
import os
import random
import time

import torch
import torch.distributed as dist
from scenarios import scenario

RANKS = 3
TYPES = [torch.float32, torch.float64, torch.half, torch.bfloat16]
TYPES += [torch.int64, torch.int32, torch.int8, torch.uint8]
REDUCTIONS = [
    (dist.ReduceOp.SUM, lambda stack: stack.sum(0)),
    (dist.ReduceOp.PRODUCT, lambda stack: stack.prod(0)),
    (dist.ReduceOp.MIN, lambda stack: stack.amin(0)),
    (dist.ReduceOp.MAX, lambda stack: stack.amax(0)),
]
PAIRS = [(dtype, reduction) for dtype in TYPES for reduction in REDUCTIONS]


class Case:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.dtype, (self.op, self.reduce) = PAIRS[seed]
        self.root = chance.randrange(RANKS)
        shape = [chance.randrange(4) for _ in range(chance.randrange(3))]
        # data[sender][receiver]. Small integers stay exact in every type.
        generator = torch.Generator().manual_seed(seed)
        self.data = torch.randint(5, (RANKS, RANKS, *shape), generator=generator)
        self.counts = torch.randint(4, (RANKS, RANKS), generator=generator)

    def gpu(self, tensor):
        return tensor.to("cuda", self.dtype)

    def blank(self, like):
        return self.gpu(torch.full_like(like, 99))


def on_random_cases(body):
    @functools.wraps(body)
    def run(rank):
        for seed in range(len(PAIRS)):
            case = Case(seed)
            found, expected = body(rank, case)
            found = torch.stack(found) if isinstance(found, list) else found
            torch.testing.assert_close(found, case.gpu(expected), rtol=0, atol=0)

    return run


@scenario(RANKS)
@on_random_cases
def all_reduce(rank, case):
    dist.all_reduce(own := case.gpu(case.data[rank]), case.op)
    return own, case.reduce(case.data)


@scenario(RANKS)
@on_random_cases
def average(rank, case):
    dist.all_reduce(own := case.gpu(RANKS * case.data[rank]), dist.ReduceOp.AVG)
    return own, case.data.sum(0)


@scenario(RANKS)
@on_random_cases
def reduce(rank, case):
    dist.reduce(own := case.gpu(case.data[rank]), case.root, case.op)
    return own, case.reduce(case.data) if rank == case.root else case.data[rank]


@scenario(RANKS)
@on_random_cases
def broadcast(rank, case):
    dist.broadcast(own := case.gpu(case.data[rank]), case.root)
    return own, case.data[case.root]


@scenario(RANKS)
@on_random_cases
def all_gather(rank, case):
    dist.all_gather(parts := list(case.blank(case.data)), case.gpu(case.data[rank]))
    return parts, case.data


@scenario(RANKS)
@on_random_cases
def all_gather_in_place(rank, case):
    whole = case.blank(case.data)
    dist.all_gather_into_tensor(whole, whole[rank].copy_(case.data[rank]))
    return whole, case.data


@scenario(RANKS)
@on_random_cases
def reduce_scatter(rank, case):
    own = case.blank(case.data[0, 0])
    dist.reduce_scatter(own, list(case.gpu(case.data[rank])), case.op)
    return own, case.reduce(case.data)[rank]


@scenario(RANKS)
@on_random_cases
def reduce_scatter_tensor(rank, case):
    own = case.blank(case.data[0, 0])
    dist.reduce_scatter_tensor(own, case.gpu(case.data[rank]), case.op)
    return own, case.reduce(case.data)[rank]


@scenario(RANKS)
@on_random_cases
def all_to_all(rank, case):
    dist.all_to_all(parts := list(case.blank(case.data[0])), list(case.gpu(case.data[rank])))
    return parts, case.data[:, rank]


@scenario(RANKS)
@on_random_cases
def uneven_all_to_all(rank, case):
    labels = torch.arange(RANKS * RANKS).view(RANKS, RANKS)
    sent, expected = case.counts[rank], case.counts[:, rank]
    wanted = labels[:, rank].repeat_interleave(expected)
    own, received = case.gpu(labels[rank].repeat_interleave(sent)), case.blank(wanted)
    dist.all_to_all_single(received, own, expected.tolist(), sent.tolist())
    return received, wanted


@scenario(RANKS)
@on_random_cases
def gather(rank, case):
    own, parts = case.gpu(case.data[rank]), list(case.blank(case.data))
    dist.gather(own, parts if rank == case.root else None, case.root)
    return (parts, case.data) if rank == case.root else (own, case.data[rank])


@scenario(RANKS)
@on_random_cases
def scatter(rank, case):
    own, parts = case.blank(case.data[0]), list(case.gpu(case.data))
    dist.scatter(own, parts if rank == case.root else None, case.root)
    return own, case.data[rank]


@scenario(RANKS)
@on_random_cases
def send_and_receive(rank, case):
    own = case.gpu(case.data[rank])
    if rank == case.root:
        for peer in sorted(set(range(RANKS)) - {rank}):
            dist.send(own, peer)
    else:
        dist.recv(own, case.root)
    return own, case.data[case.root]


@scenario(2)
def large_buffers(rank):
    count = 1 << 20
    own, whole = torch.full([count], rank + 1.0).cuda(), torch.empty(2 * count).cuda()
    dist.all_gather_into_tensor(whole, own)
    dist.reduce_scatter_tensor(own, whole)
    dist.all_reduce(own)
    assert own.eq(6).all()


@scenario(2)
def large_buffers_leave_no_file():
    dist.all_reduce(torch.ones(1 << 20).cuda())
    dist.barrier()
    assert sorted(os.listdir(os.path.dirname(os.environ["FASTCI_HUB"]))) == ["bin", "hub", "notes"]


@scenario(RANKS)
def rounding_follows_the_ranks_whoever_comes_first(rank):
    parts = torch.randn(RANKS, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    for late in range(RANKS):
        time.sleep(0.05 * (rank == late))
        dist.all_reduce(own := parts[rank].cuda())
        assert torch.equal(own.cpu(), parts[0] + parts[1] + parts[2])


@scenario(RANKS)
def other_types(rank):
    dist.all_reduce(number := torch.tensor([rank + 1j]).cuda())
    dist.all_reduce(flags := torch.tensor([rank == 1, False]).cuda())
    dist.broadcast(byte := torch.tensor([rank + 0.5]).to("cuda", torch.float8_e4m3fn), 1)
    assert (number.item(), flags.tolist(), byte.item()) == (3 + 3j, [True, False], 1.5)
