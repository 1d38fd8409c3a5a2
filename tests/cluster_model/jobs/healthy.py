"""Jobs that are right on real GPUs, or whose failure has nothing to do with communication."""

import contextlib
import copy
import os
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.multiprocessing as mp
from scenarios import connected, join, scenario, two_groups
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def total(value, group=None, device="cuda"):
    tensor = torch.tensor([float(value)], device=device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def trains_like_one_process(rank, wrap):
    torch.manual_seed(0)
    data = torch.randn(8, 4).cuda()
    alone = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).cuda()
    parallel = wrap(copy.deepcopy(alone))
    for model, batch in (alone, data), (parallel, data.chunk(2)[rank]):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    assert_close(parallel(data), alone(data))


@scenario(2)
def an_early_copy_is_thrown_away(rank):
    for _ in range(20):  # Python specialises a call that repeats
        value = torch.ones(1, device="cuda")
        work = dist.all_reduce(value, async_op=True)
        value.cpu()
        value.item()
        work.wait()
        assert value.item() == 2


@scenario(2)
def ddp(rank):
    trains_like_one_process(rank, DistributedDataParallel)


@scenario(2, backend="gloo")
def ddp_on_gloo_with_gpu_tensors(rank):
    trains_like_one_process(rank, DistributedDataParallel)


@scenario(2)
def fsdp1(rank):
    trains_like_one_process(rank, FullyShardedDataParallel)


@scenario(2)
def fsdp2(rank):
    trains_like_one_process(rank, fully_shard)


@scenario(2)
def a_distributed_checkpoint_is_loaded_with_other_shards(rank):
    import torch.distributed.checkpoint as checkpoint

    mesh, whole = dist.init_device_mesh("cuda", (2,)), torch.arange(16.0).view(4, 4).cuda()
    folder = f"{os.environ['FOLDER']}/checkpoint"
    checkpoint.save({"weight": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=folder)
    loaded = {"weight": distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)])}
    checkpoint.load(loaded, checkpoint_id=folder)
    assert_close(loaded["weight"].to_local(), whole.chunk(2, 1)[rank])


@scenario(2)
def sync_batch_norm_equals_one_large_batch(rank):
    torch.manual_seed(0)
    whole, weights = torch.randn(5, 3, 4, requires_grad=True), torch.randn(5, 3, 4)
    own = slice(2) if rank else slice(2, None)
    plain, synchronised = torch.nn.BatchNorm1d(3), torch.nn.SyncBatchNorm(3).cuda()
    part = whole[own].detach().cuda().requires_grad_()
    expected, found = plain(whole), synchronised(part)
    expected.backward(weights)
    found.backward(weights[own].cuda())
    dist.all_reduce(synchronised.weight.grad)
    torch.testing.assert_close(
        [found, part.grad, synchronised.weight.grad, synchronised.running_var],
        [expected[own], whole.grad[own], plain.weight.grad, plain.running_var],
        check_device=False,
    )


@scenario(4)
def dtensor_on_a_mesh(rank):
    mesh, whole = dist.init_device_mesh("cuda", (2, 2)), torch.arange(16.0).view(4, 4).cuda()
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_close((sharded @ sharded).full_tensor(), whole @ whole)


@scenario(2)
def context_parallel_attention_equals_the_whole(rank):
    from torch.distributed.tensor.experimental import _attention as parallel
    from torch.nn.attention import SDPBackend, sdpa_kernel

    mesh, attend = dist.init_device_mesh("cuda", (2,)), nn.functional
    for backend, dtype, tolerance in (
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 0.05),
        (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 0.05),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 1e-5),
    ):
        torch.manual_seed(0)
        given = [torch.randn(1, 2, 128, 8, device="cuda", dtype=dtype) for _ in range(3)]
        whole = [each.cpu().float().requires_grad_() for each in given]
        expected = attend.scaled_dot_product_attention(*whole, is_causal=True)
        expected.sum().backward()
        sharded = parallel.context_parallel(mesh, buffers=given, buffer_seq_dims=[2, 2, 2])
        with sharded, sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            parts = [each.clone().requires_grad_() for each in given]
            result = attend.scaled_dot_product_attention(*parts, is_causal=True)
            result.sum().backward()
        found = [result.detach(), *(each.grad for each in parts)]
        found = parallel.context_parallel_unshard(mesh, found, [2] * 4)
        for each, wanted in zip(found, [expected, *(each.grad for each in whole)], strict=True):
            assert_close(each.cpu().float(), wanted, atol=tolerance, rtol=tolerance)


@scenario(4, backend=None)
def a_mesh_splits_a_world_that_is_bound_to_devices(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, device_id=torch.device("cuda", rank))
    mesh = dist.init_device_mesh("cuda", (2, 2))
    assert total(rank, mesh.get_group(0)) == (4 if rank % 2 else 2)
    assert total(rank, mesh.get_group(1)) == (1 if rank < 2 else 5)


@scenario(2)
def functional_collectives_also_when_compiled(rank):
    def twice_the_sum(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) * 2

    for function in twice_the_sum, torch.compile(twice_the_sum, backend="eager"):
        assert function(torch.ones(2).cuda()).tolist() == [4, 4]


@scenario(2)
def transformers_7742_and_trl_7245():
    """Gradients are averaged before they are due, or never. Only the count shows either."""
    model = DistributedDataParallel(nn.Linear(4, 2, bias=False).cuda())
    for name, context in ("wasteful", contextlib.nullcontext), ("frugal", model.no_sync):
        os.environ["FASTCI_SESSION"] = name
        for _ in range(3):
            with context():
                model(torch.ones(4).cuda()).sum().backward()
        model(torch.ones(4).cuda()).sum().backward()
    os.environ["FASTCI_SESSION"] = "unwrapped"
    model.module(torch.ones(4).cuda()).sum().backward()


@scenario(2)
def objects(rank):
    gathered = [None, None]
    dist.all_gather_object(gathered, "x" * (rank + 1))
    assert gathered == ["x", "xx"]


@scenario(2)
def one_rank_is_slow(rank):
    time.sleep(rank)
    assert total(1) == 2


@scenario(4)
def subgroups_make_different_numbers_of_calls(rank):
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    for _ in range(1 + rank // 2):
        assert total(rank, group) == (1 if rank < 2 else 5)


@scenario(4)
def groups_clash_but_are_never_used(rank):
    dist.new_group([0, 1] if rank < 2 else [2, 3])
    assert total(1) == 4


@scenario(3)
def a_ring_is_batched(rank):
    received = torch.zeros(1).cuda()
    receive = dist.P2POp(dist.irecv, received, (rank - 1) % 3)
    send = dist.P2POp(dist.isend, torch.full([1], float(rank)).cuda(), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    assert received.item() == (rank - 1) % 3


@scenario(2)
def only_the_last_of_several_calls_is_waited_for(rank):
    first, second = torch.ones(4).cuda().chunk(2)
    dist.all_reduce(first, async_op=True)
    second.add_(1)  # beside the buffer in flight
    dist.all_reduce(first, async_op=True)
    dist.all_reduce(second, async_op=True).wait()
    assert first.tolist() == second.tolist() == [4, 4]


@scenario(2)
def synchronize_takes_the_place_of_wait(rank):
    tensor = torch.ones(1).cuda()
    dist.all_reduce(tensor, async_op=True)
    torch.cuda.synchronize()
    assert tensor.item() == 2


@scenario(2)
def asking_whether_work_is_complete_does_not_block(rank):
    tensor, other = torch.ones(1).cuda(), dist.new_group()
    connected()
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
    dist.barrier(other)
    if rank == 1:
        work = dist.all_reduce(tensor, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    assert tensor.item() == 2


@scenario(2)
def two_threads_use_groups_in_opposite_orders(rank):
    groups, totals = two_groups(), []

    def add(group, delay):
        time.sleep(delay)
        totals.append(total(1, group, f"cuda:{rank}"))

    thread = threading.Thread(target=add, args=(groups[0], 0.2 * rank))
    thread.start()
    add(groups[1], 0.2 * (1 - rank))
    thread.join()
    assert totals == [2, 2]


def default_store():
    return dist.distributed_c10d._get_default_store()


@scenario(2)
def the_host_runs_ahead_to_gloo(rank):
    gloo, tensors = dist.new_group(backend="gloo"), torch.ones(2, 4).cuda()
    connected()
    if rank == 0:
        dist.barrier(gloo)
    dist.all_reduce(tensors[0])
    dist.broadcast(tensors[1], 0)
    if rank == 1:
        dist.barrier(gloo)
    assert (tensors[:, ::2] + 1).tolist() == [[3, 3], [2, 2]]


@scenario(3)
def a_host_outside_the_cycle_has_to_run_ahead_too(rank):
    first, second = (dist.new_group(pair, backend="gloo") for pair in ([0, 2], [0, 1]))
    pair, tensor = dist.new_group([0, 1]), torch.ones(1).cuda()
    if rank < 2:
        connected(pair)
    if rank > 0:
        dist.send(tensor, 2) if rank == 1 else dist.recv(tensor, 1)
    if rank == 0:
        dist.all_reduce(torch.ones(1).cuda(), group=pair)
    if rank == 2:
        dist.recv(tensor, 1)
    for group in first, second:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.barrier(group)
    if rank == 1:
        dist.all_reduce(tensor, group=pair)
        dist.send(tensor, 2)
    assert tensor.item() == (2 if rank else 1)


@scenario(2)
def the_host_runs_ahead_to_the_store(rank):
    tensor = torch.full([1], rank + 1.0).cuda()
    dist.recv(tensor.clone(), 0) if rank else dist.send(tensor, 1)
    if rank == 0:
        dist.send(tensor, 1)
        tensor.zero_()
        default_store().set("sent", "")
    else:
        default_store().wait(["sent"])
        dist.recv(tensor, 0)
    assert tensor.item() == rank


@scenario(2)
def two_streams_use_groups_in_opposite_orders(rank):
    groups, tensors = two_groups(), torch.ones(2, 1).cuda()
    for index in rank, 1 - rank:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(tensors[index], group=groups[index])
    torch.cuda.synchronize()
    assert tensors.tolist() == [[2], [2]]


@scenario(2)
def futures_are_taken_in_opposite_orders(rank):
    groups = two_groups()
    futures = [
        dist.all_reduce(torch.ones(1).cuda(), group=groups[index], async_op=True).get_future()
        for index in (rank, 1 - rank)
    ]
    assert [future.wait()[0].item() for future in futures] == [2, 2]


@scenario(2)
def running_ahead_of_a_kernel_needs_a_real_gpu(rank):
    def job():
        if rank == 0:
            dist.barrier(gloo)
        dist.all_reduce(tensor)
        tensor.div_(2)
        if rank == 1:
            dist.barrier(gloo)
        return tensor.item()

    gloo, tensor = dist.new_group(backend="gloo"), torch.ones(1).cuda()
    connected()
    with pytest.raises(dist.DistBackendError, match="This needs a real GPU"):
        job()


@scenario(2)
def no_rank_closes_a_gloo_group_that_another_still_connects(rank):
    def finish_slowly(*arguments):
        time.sleep(0.2 * rank)
        Path(os.environ["FOLDER"], f"connected{rank}").touch()
        finish(*arguments)

    finish = dist.distributed_c10d._register_process_group
    with mock.patch.object(dist.distributed_c10d, "_register_process_group", finish_slowly):
        dist.new_group(backend="gloo")
    assert Path(os.environ["FOLDER"], "connected1").exists()


@scenario(3)
def gloo_calls_that_need_not_wait_for_everyone(rank):
    gloo, value = dist.new_group(backend="gloo"), torch.tensor([rank])
    if rank == 2:  # the others have left the gather by the time that it joins
        dist.recv(torch.ones(1).cuda(), 1)
        torch.cuda.synchronize()
    dist.gather(value, [value.clone() for _ in range(3)] if rank == 0 else None, group=gloo)
    if rank == 1:
        dist.send(torch.ones(1).cuda(), 2)
        dist.send(value, 0, gloo)
    if rank == 0:
        assert dist.recv(value, group=gloo) == value.item() == 1
    dist.barrier()


@scenario(2)
def waits_that_are_meant_to_time_out(rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"[Tt]imeout"):
            default_store().wait(["never"], timedelta(seconds=0.2))
    dist.barrier()


@scenario(2)
def a_thread_sets_the_key(rank):
    if rank == 0:
        threading.Timer(0.3, default_store().set, ["key", "value"]).start()
    else:
        assert default_store().get("key") == b"value"
    dist.barrier()


@scenario(2)
def a_rank_sets_the_key_after_it_has_left(rank):
    store = dist.FileStore(f"{os.environ['FOLDER']}/own")
    if rank == 0:
        dist.destroy_process_group()
        time.sleep(0.3)
        store.set("key", "value")
    assert store.get("key") == b"value"


def wait_for_the_parent(rank, path, ready):
    join(rank)
    store = dist.FileStore(path)
    ready.release()
    store.wait(["go"])


@scenario(backend=None)
def the_parent_sets_the_key():
    os.environ["WORLD_SIZE"] = "2"
    store, ready = dist.FileStore(f"{os.environ['FOLDER']}/own"), mp.Semaphore(0)
    ranks = mp.start_processes(
        wait_for_the_parent, (store.path, ready), 2, False, start_method="fork"
    )
    assert all(ready.acquire(timeout=60) for _ in range(2))
    time.sleep(0.3)
    store.set("go", "")
    while not ranks.join():
        pass


@scenario(2, backend="cpu:gloo,cuda:nccl")
def one_group_has_two_backends(rank):
    assert total(1, device="cpu") == total(1) == 2


@scenario(2, backend="gloo")
def gloo_alone(rank):
    assert total(1, device="cpu") == 2


@scenario(2, backend=None)
def the_group_is_made_again_and_again(rank):
    for store in "first", "tcp", "second":
        join(rank, store=store)
        assert total(1) == 2
        dist.destroy_process_group()


@scenario(2, backend=None)
def waiting_for_ranks_times_out_as_asked(rank):
    if rank == 0:
        with pytest.raises(dist.DistStoreError):
            dist.init_process_group("nccl", rank=0, timeout=timedelta(seconds=0.1))
        os.mkdir(f"{os.environ['FOLDER']}/over")
    while not os.path.exists(f"{os.environ['FOLDER']}/over"):
        time.sleep(0.01)


def fail_after_the_last_collective(rank, failing):
    join(rank, store=f"store-{len(failing)}")
    total(1)
    assert rank not in failing
    time.sleep(0.2)


@scenario(backend=None)
def an_assertion_fails_after_the_last_collective():
    os.environ["WORLD_SIZE"] = "2"
    for failing in [0], [0, 1]:
        with pytest.raises(mp.ProcessRaisedException, match="AssertionError"):
            mp.start_processes(fail_after_the_last_collective, [failing], 2, start_method="fork")


def idle_in_a_group(rank, ready):
    join(rank)
    total(1)
    ready.release()
    time.sleep(60)


@scenario(backend=None)
def idle_workers_are_terminated():
    os.environ["WORLD_SIZE"] = "2"
    context = mp.get_context("fork")
    ready = context.Semaphore(0)
    workers = [context.Process(target=idle_in_a_group, args=(rank, ready)) for rank in range(2)]
    for worker in workers:
        worker.start()
    assert all(ready.acquire(timeout=60) for _ in workers)
    for worker in workers:
        worker.terminate()
        worker.join()


@scenario(backend=None)
def a_group_leaves_no_thread_or_variable_behind():
    torch.cuda.init()  # older releases of torch set a variable here
    before = threading.enumerate(), dict(os.environ)
    join(0)
    DistributedDataParallel(nn.Linear(1, 1).cuda())(torch.ones(1).cuda()).backward()
    dist.destroy_process_group()
    assert (threading.enumerate(), dict(os.environ)) == before
