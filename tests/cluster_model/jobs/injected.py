"""A project's own tests of its fault tolerance, on two nodes of two GPUs."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from tiny_trainer.model import Transformer
from tiny_trainer.training import train


def worker(rank, store, body):
    torch.cuda.set_device(rank)
    timeout = timedelta(seconds=2)
    dist.init_process_group("nccl", f"file://{store}", timeout, rank=rank, world_size=4)
    body(rank)
    dist.destroy_process_group()


@pytest.fixture
def launch(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCI_SESSION", request.node.name)

    def run(body):
        store = tmp_path / str(len(os.listdir(tmp_path)))
        mp.start_processes(worker, (store, body), 4, start_method="fork")

    return run


def steps(_rank, count=5, work=0.0):
    weight = torch.ones(1 << 14, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(count):
        until = time.process_time() + work
        while time.process_time() < until:
            pass
        weight.grad = torch.ones_like(weight)
        dist.all_reduce(weight.grad)
        optimizer.step()


@pytest.mark.fastci_inject("kill", rank=1, step=3)
def test_kill(launch):
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        launch(steps)
    launch(steps)


@pytest.mark.fastci_inject("kill:rank=3", step=5)
def test_kill_when_nobody_waits(launch):
    with pytest.raises(mp.ProcessExitedException):
        launch(steps)


@pytest.mark.fastci_inject("hang", rank=2, step=2)
def test_hang(launch):
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        launch(steps)


@pytest.mark.fastci_inject(kind="hang", rank=1, step=1)
def test_hang_when_nobody_waits(launch):
    with pytest.raises(mp.ProcessExitedException):
        launch(lambda rank: steps(rank, 1))


@pytest.mark.fastci_inject("slow-gpu", rank=2, step=1, factor=4)
def test_slow_gpu(launch):
    launch(lambda rank: steps(rank, 12, work=0.01))


@pytest.mark.fastci_inject("slow-nic", rank=3, step=2, factor=3)
def test_slow_nic(launch):
    launch(lambda rank: steps(rank, 8))


@pytest.mark.fastci_inject("cut-link", rank=1, step=2)
@pytest.mark.fastci_inject("cut-link", link="b0.g1/b0.nvs", rank=1, step=2)
def test_cut_off(launch):
    with pytest.raises(mp.ProcessRaisedException, match="never arrive"):
        launch(steps)


@pytest.mark.fastci_inject("slow-gpu")
def test_own_bug(launch):
    with pytest.raises(mp.ProcessRaisedException):
        launch(lambda rank: steps(rank, 1 if rank == 3 else 2))


def test_healthy_again(launch):
    launch(steps)


@pytest.mark.fastci_inject("kill", step=6)
def test_too_late(launch):
    launch(steps)


@pytest.mark.fastci_inject("melt")
def test_unknown():
    pass


def test_undisturbed_training(launch):
    def body(_rank):
        torch.manual_seed(0)
        train(Transformer(32).cuda(), 16, 20, checkpoint_path=Path(os.environ["UNDISTURBED"]))

    launch(body)
