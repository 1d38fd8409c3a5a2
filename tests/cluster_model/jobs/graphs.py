"""CUDA graphs."""

import copy

import pytest
import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.testing import assert_close


def captured(kernels):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing()
        return graph, kernels()


@scenario(backend=None)
def a_capture_does_nothing_and_a_replay_runs_no_python():
    count, step = torch.zeros(2, device="cuda"), 1
    graph, doubled = captured(lambda: count.add_(step) * 2)
    assert count.tolist() == [0, 0]
    assert doubled.isnan().all()
    step = 100
    graph.replay()
    graph.replay()
    assert (count.tolist(), doubled.tolist()) == ([2, 2], [4, 4])


@scenario(backend=None)
def a_replay_knows_only_addresses():
    x = torch.ones(2, device="cuda")
    graph, y = captured(lambda: x[:1] + x[1:])
    old, x.data = x.data, torch.full((2,), 5.0, device="cuda")
    graph.replay()
    assert y.item() == 2
    del old
    graph.replay()
    assert y.isnan().all()
    graph, _ = captured(x.sum)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


@scenario(backend=None)
def the_host_cannot_wait_during_a_capture():
    x = torch.ones(2, device="cuda")
    for wait in (
        x.cpu,
        x.nonzero,
        lambda: x.sum().item(),
        lambda: torch.tensor([1], device="cuda"),
        torch.cuda.synchronize,
    ):
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            captured(wait)
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        torch.cuda.CUDAGraph().replay()


@scenario(backend=None)
def each_replay_draws_from_the_state_that_was_captured():
    torch.manual_seed(0)
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    usual, other = generator.graphsafe_get_state(), torch.Generator("cuda").manual_seed(7)
    eager = other.clone_state()
    generator.graphsafe_set_state(other)
    graph, noise = captured(lambda: torch.rand(3, device="cuda"))
    generator.graphsafe_set_state(usual)
    for _ in range(2):
        graph.replay()
        assert_close(noise, torch.rand(3, device="cuda", generator=eager))
    assert generator.get_offset() == 0


@scenario(ranks=2)
def a_whole_step_is_captured(rank):
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1, bias=False)).cuda()
    models = eager, copy.deepcopy(eager)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in models]
    x = torch.zeros(6, 4, device="cuda")

    def step(side):
        optimizers[side].zero_grad()
        models[side](x).square().mean().backward()
        for each in models[side].parameters():
            dist.all_reduce(each.grad)
        optimizers[side].step()

    graph, _ = captured(lambda: step(1))
    for batch in torch.randn(3, 2, 6, 4):
        x.copy_(batch[rank])
        step(0)
        graph.replay()
    assert_close(models[1].state_dict(), eager.state_dict())


@scenario(backend=None)
def a_module_is_made_of_graphs():
    eager = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)).cuda()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (torch.zeros(3, 4).cuda(),))
    x = torch.randn(3, 4).cuda()
    for model in eager, graphed:
        model(x).square().sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in (graphed, eager)))
