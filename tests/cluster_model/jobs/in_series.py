"""Jobs on one port that share a cluster. Each leaves a file once it is stuck."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from scenarios import join


def worker(rank, is_stuck):
    join(rank, store="tcp")
    dist.barrier()
    work = dist.all_reduce(torch.ones(1).cuda(), async_op=True) if rank or not is_stuck else None
    if is_stuck:
        Path(os.environ["FOLDER"], f"stuck-{rank}").touch()
    work.wait() if work else time.sleep(300)
    torch.optim.SGD([torch.ones(1, device="cuda", requires_grad=True)]).step()
    dist.destroy_process_group()


@pytest.mark.fastci_inject("kill", step=1)
@pytest.mark.fastci_inject("slow-nic", factor=100)
def test_stuck():
    mp.start_processes(worker, (True,), 2, start_method="fork")


def test_healthy():
    mp.start_processes(worker, (False,), 2, start_method="fork")


@pytest.mark.fastci_inject("kill", step=1)
@pytest.mark.fastci_inject("slow-nic", factor=100)
def test_armed_beside_another():
    Path(os.environ["FOLDER"], "armed").touch()
    wait_for("finished")
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        test_healthy()


def wait_for(name):
    while not Path(os.environ["FOLDER"], name).exists():
        time.sleep(0.01)


if __name__ == "__main__":  # two pytests at once, as under pytest-xdist
    if not (other := os.fork()):
        os._exit(pytest.main([*sys.argv[1:], "-k", "beside_another"]))
    wait_for("armed")
    os.environ["FASTCI_SESSION"] = "bystander"
    status = pytest.main([*sys.argv[1:], "-k", "healthy"])
    Path(os.environ["FOLDER"], "finished").touch()
    sys.exit(status or os.waitstatus_to_exitcode(os.waitpid(other, 0)[1]))
