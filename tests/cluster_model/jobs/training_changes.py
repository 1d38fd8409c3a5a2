"""Each job runs as the base and as the head. The marks are what the comparison must say, and where."""

import gc
import os

import torch
import torch.distributed as dist
from scenarios import scenario as plain_scenario
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import _fastci_devices


def scenario(ranks=1):
    def both(body):
        def run():
            for is_head in False, True:
                os.environ["FASTCI_SESSION"] = f"{body.__name__} {'head' if is_head else 'base'}"
                torch.manual_seed(0)
                body(is_head)
                gc.collect()
                _fastci_devices.end_test()

        return plain_scenario(ranks, "nccl" if ranks > 1 else None)(run)

    return both


def network(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 4)).cuda()


def loss_of(model):
    return model(torch.randn(6, 8, device="cuda")).square().mean()


def train(model, optimizer, steps=3):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@scenario()
def layers_are_renamed_and_reordered(is_head):  # identical
    model = network()
    model = nn.Sequential(nn.Identity(), *model) if is_head else model
    train(model, torch.optim.Adam([*model.parameters()][:: -1 if is_head else 1]))


@scenario()
def another_kernel_takes_the_step(is_head):  # rounding
    model = network()
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=is_head), steps=20)


@scenario()
def a_deep_sum_in_bfloat16_has_another_order(is_head):  # rounding
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, 0) for _ in range(3)))
    model, head = model.cuda().bfloat16(), torch.randn(16, 9).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for batch in torch.randn(6, 4, 5, 2, 16).cuda().bfloat16():
        for part in [batch.transpose(0, 1).flatten(1, 2)] if is_head else batch:
            (-(model(part) @ head).float().log_softmax(-1)[..., 0].sum() / 40).backward()
        optimizer.step()
        optimizer.zero_grad()


@scenario()
def a_loss_in_bfloat16_is_halved(is_head):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model) / (1 + is_head)
    loss.backward()  # numerics: Gradients are 0.5 times the base's at step 1
    optimizer.step()


@scenario()
def a_schedule_is_a_step_late(is_head):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 0.1 if step < 3 + is_head else 0.05
        loss_of(model).backward()
        optimizer.step()  # numerics: Updates are 2 times the base's at step 4
        optimizer.zero_grad()


@scenario()
def a_small_gradient_is_dropped_with_no_optimiser(is_head):
    model = network(512)
    model[0].bias.register_hook(lambda gradient: gradient * (not is_head))
    loss_of(model).backward()  # numerics: The gradients of 0.bias are zero at step 1


@scenario()
def a_late_step_goes_wrong(is_head):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(50):
        loss_of(model).backward()  # numerics: at step 48, and not at step 32
        if not (is_head and step == 40):
            model[0].weight.data.mul_(0.99)
        optimizer.step()
        optimizer.zero_grad()


@scenario()
def a_group_of_parameters_is_left_out(is_head):
    model = network()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.dim() > 1 or not is_head])
    loss_of(model).backward()
    optimizer.step()  # lost-update: gradients for 2 parameters (0.bias)


@scenario()
def only_the_last_layer_was_ever_trained(_):  # identical
    model = network()
    train(model, torch.optim.SGD(model[2].parameters()))


@scenario(ranks=3)
def one_rank_has_another_rate(is_head):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        if is_head and step == 2 and dist.get_rank() == 1:
            optimizer.param_groups[0]["lr"] = 0.2
        loss_of(model).backward()
        optimizer.step()  # drift: on rank 1 differ from the others after step 3


@scenario(ranks=2)
def shards_of_master_weights_are_not_gathered(is_head):
    model = network()
    own = [*model.parameters()][dist.get_rank() :: 2]
    masters = [each.detach().clone() for each in own]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for _ in range(3):
        model.zero_grad()
        loss_of(model).backward()
        for master, each in zip(masters, own, strict=True):
            master.grad = each.grad
        optimizer.step()  # drift: after step 1
        for master, each in zip(masters, own, strict=True):
            each.data.copy_(master)
        for number, each in enumerate([*model.parameters()][is_head:], is_head):
            dist.broadcast(each.data, number % 2)


@scenario(ranks=2)
def weights_are_averaged_in_place_of_gradients(is_head):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        loss_of(model).backward()
        for each in [] if is_head else model.parameters():
            dist.all_reduce(each.grad, dist.ReduceOp.AVG)
        optimizer.step()  # numerics: at step 1
        optimizer.zero_grad()
        for each in model.parameters() if is_head else []:
            dist.all_reduce(each.data, dist.ReduceOp.AVG)
    _fastci_devices.end_test()


@scenario(ranks=2)
def a_metric_is_reduced_at_each_step(is_head):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(4):
        (loss := loss_of(model)).backward()
        if is_head and step:
            dist.all_reduce(loss.detach())  # traffic: This line has 3, against 0
        optimizer.step()


@scenario()
def outputs_are_kept(is_head):
    model, kept = network(), []
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        outputs = model(torch.randn(6, 8, device="cuda"))  # memory: grows by 512 B in each step
        outputs.sum().backward()
        optimizer.step()
        kept = [*kept * is_head, outputs.detach()]


@scenario()
def a_loss_is_logged_at_each_step(is_head):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        (loss := loss_of(model)).backward()
        if is_head:
            f"{loss:.3f}"  # host-sync: 1 times a step, against 0
        optimizer.step()


@scenario()
def a_comment_accepts_a_wait(is_head):  # identical
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        (loss := loss_of(model)).backward()
        if is_head:
            loss.item()  # fastci: accept host-sync
        optimizer.step()


@scenario()
def an_old_race_stays(is_head):  # identical
    train(model := network(), torch.optim.SGD(model.parameters()))
    if is_head:
        model[0].bias.detach().to("cpu", non_blocking=True).max()
    else:
        model[0].bias.detach().to("cpu", non_blocking=True).sum()


@scenario(ranks=2)
def ranks_free_their_finished_models_at_different_times(is_head):  # identical
    kept = []
    for number in range(3):
        model = DistributedDataParallel(network())
        train(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), steps=5)
        if is_head and number == dist.get_rank():
            kept += model, optimizer
    gc.collect()
    _fastci_devices.end_test()
