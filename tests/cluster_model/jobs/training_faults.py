"""Jobs that end well. One with a marked line has that fault there, and the others have none."""

import gc

import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 3)).cuda()


def loss_of(model):
    return model(torch.randn(4, 8, device="cuda")).square().mean()


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@scenario(backend=None)
def a_side_stream_does_not_wait_for_its_input():
    side = torch.cuda.Stream()
    for _ in range(2):
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(side):
            x.sum()  # race
        torch.cuda.synchronize()


@scenario(backend=None)
def an_event_is_recorded_too_early():
    side, x = torch.cuda.Stream(), torch.zeros(4).cuda()
    with torch.cuda.stream(side):
        done = side.record_event()
        x.add_(1)
    done.wait()
    x.sum()  # race


@scenario(backend=None)
def rows_and_columns_cross():
    x = torch.zeros(4, 4).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[1:, 2].add_(1)
    x[2, 1:].add_(1)  # race


@scenario(ranks=2)
def a_collective_is_waited_for_on_another_stream():
    x = torch.ones(4).cuda()
    work = dist.all_reduce(x, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    x.sum()  # race


@scenario(backend=None)
def a_prefetched_batch_is_freed_while_it_is_used():
    side = torch.cuda.Stream()
    for size in 200, 100:
        with torch.cuda.stream(side):
            batch = torch.ones(size, device="cuda")  # race
        torch.cuda.current_stream().wait_stream(side)
        batch.sum()
        del batch


@scenario(backend=None)
def a_staging_buffer_is_refilled_during_its_upload():
    staging = torch.zeros(4).pin_memory()
    staging.to("cuda", non_blocking=True)
    staging.fill_(1)  # race


@scenario(backend=None)
def a_download_is_read_at_once():
    torch.ones(4, device="cuda").to("cpu", non_blocking=True).tolist()  # race


@scenario(backend=None)
def streams_keep_to_their_own_columns():
    x = torch.zeros(4, 6).cuda()
    for half in x[:, :3], x[:, 3:]:
        with torch.cuda.stream(torch.cuda.Stream()):
            half.add_(1)
    torch.cuda.synchronize()
    assert x.sum() == 24


@scenario(backend=None)
def the_host_orders_two_streams():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for wait in lambda x: x[0].item(), lambda _: main.synchronize(), lambda x: x[x > 0]:
        x = torch.ones(4, device="cuda")
        wait(x)
        with torch.cuda.stream(side):
            x.add_(1)
        assert side.record_event().query()


@scenario(backend=None)
def autograd_orders_its_streams():
    model, side = network(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hidden = model[0](torch.randn(4, 8, device="cuda"))
    torch.cuda.current_stream().wait_stream(side)
    hidden.record_stream(torch.cuda.current_stream())
    model[1:](hidden).sum().backward()
    torch.optim.SGD(model.parameters()).step()


@scenario(backend=None)
def a_model_spans_two_gpus():
    train(nn.DataParallel(network(), device_ids=[0, 1]))


@scenario(ranks=2)
def torchs_own_wrappers_have_no_fault():
    compressed = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    compressed.register_comm_hook(None, fp16_compress_hook)
    train(compressed)
    train(FullyShardedDataParallel(network(), use_orig_params=True))
    train(
        FullyShardedDataParallel(
            network().cpu(), device_id=dist.get_rank(), cpu_offload=CPUOffload(True)
        )
    )
    model = network()
    for part in model[0], model[2], model:
        fully_shard(part)
    train(model)


@scenario(backend=None)
def a_sum_starts_from_garbage():
    total = torch.empty(4, device="cuda")
    total += 1  # uninitialised
    total.sum().item()


@scenario(backend=None)
def a_norm_takes_in_the_padding():
    flat = torch.empty(8, device="cuda")
    flat[:5] = 1
    flat /= 2
    size = flat.norm()  # uninitialised
    size.cpu()


@scenario(backend=None)
def a_permutation_misses_a_row():
    rows = torch.empty(3, 2, device="cuda")
    rows[torch.tensor([0, 0, 2], device="cuda")] = torch.ones(3, 2, device="cuda")
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    (rows @ weight).sum().backward()  # uninitialised
    torch.optim.SGD([weight]).step()


@scenario(backend=None)
def a_storage_is_used_before_it_is_refilled():
    x = torch.ones(4, device="cuda")
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(16)
    bool(x.sum() > 0)  # uninitialised


@scenario(backend=None)
def garbage_is_masked_or_only_gives_a_shape():
    cache = torch.empty(4, 2, device="cuda")
    cache[:2] = 1
    is_filled = torch.arange(4, device="cuda")[:, None] < 2
    assert torch.where(is_filled, cache * 2, 0).sum() == 8
    assert torch.cat([cache, cache])[torch.tensor([0, 5], device="cuda")].sum() == 4
    cache.cpu()
    pairs = torch.empty(3000, 2, device="cuda")
    pairs[:, 0], pairs[:, 1] = 1, 2
    assert pairs.sum() == 9000
    assert network()(torch.empty(5, 8, device="cuda")).shape == (5, 3)


@scenario(backend=None)
def gradients_are_cleared_before_the_step():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        loss_of(model).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()  # lost-update


@scenario(backend=None)
def a_layer_is_replaced_after_the_optimiser_is_made():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    model[2] = nn.Linear(9, 5).cuda()
    loss_of(model).backward()
    optimizer.step()  # lost-update


@scenario(backend=None)
def other_ways_to_use_a_gradient():
    maker, critic = network(), nn.Linear(3, 1).cuda()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (maker, critic)]
    loss_of(maker).backward()  # to warm up
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss_of(
                lambda x: critic(checkpoint(maker, x.requires_grad_(), use_reentrant=True))
            ).backward()
            optimizer.step()
    for _ in range(2):  # each sample's gradient is clipped, and kept aside
        totals = [0] * 4
        for _ in range(2):
            maker.zero_grad()
            loss_of(maker).backward()
            totals = [
                t + p.grad.clamp(-1, 1) for t, p in zip(totals, maker.parameters(), strict=True)
            ]
        for total, parameter in zip(totals, maker.parameters(), strict=True):
            parameter.grad = total
        optimizers[0].step()
    searching = torch.optim.LBFGS(maker.parameters(), max_iter=3)

    def closure():
        searching.zero_grad()
        (loss := loss_of(maker)).backward()
        return loss

    for _ in range(2):
        searching.step(closure)


@scenario(backend=None)
def a_comment_accepts_a_race():
    torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum()  # fastci: accept race


@scenario(backend=None)
def nothing_keeps_a_tensor_alive():
    train(network())
    loss_of(model := network()).backward()
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(9, device="cuda")))
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() == 0
