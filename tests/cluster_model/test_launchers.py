"""Ranks as users start them."""

import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cluster_model import Cluster, Collective, DeviceUse

HEADER = """\
import os, sys, time, torch, torch.distributed as dist
sys.path.append(os.path.abspath(".venv/lib/site-packages"))
from library import total
"""
LIBRARY = """\
import torch, torch.distributed as dist
def total():
    dist.all_reduce(torch.ones(1, device=dist.get_rank()))
"""
JOBS = """\
job = os.environ["FASTCI_SESSION"] = sys.argv[1]
if job == "three_worlds":
    for world in range(3):
        dist.init_process_group("nccl")
        try:
            if world != 1 or dist.get_rank() != 1:
                total()
        except dist.DistBackendError:
            pass
        dist.destroy_process_group()
elif job == "never_joins" and os.environ["RANK"] != "1":
    time.sleep(0.2 * (os.environ["RANK"] == "2"))
    dist.init_process_group("nccl")
elif job == "dies":
    dist.init_process_group("nccl")
    total()
    os._exit(3) if dist.get_rank() == 1 else time.sleep(60)
"""
LAUNCHES = """\
import contextlib
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main
options = "--nproc-per-node=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 job.py"
main([*options.split(), "three_worlds"])
with contextlib.suppress(ChildFailedError):
    main([*options.split(), "never_joins"])
main([*options.split(), "dies"])
"""


def write_job(root, body):
    installed = root / ".venv/lib/site-packages"
    installed.mkdir(parents=True)
    (installed / "library.py").write_text(LIBRARY)
    (root / "job.py").write_text(HEADER + body)


@pytest.fixture(scope="module")
def torchrun(simulate, tmp_path_factory):
    """One process launches them all, as a pytest may. With a seed, they share a fork server."""
    write_job(root := tmp_path_factory.mktemp("torchrun"), JOBS)
    (root / "launches.py").write_text(LAUNCHES)
    return simulate("launches.py", root=root, PYTHONHASHSEED="0")


def summary(run, session=None):
    return [(found.kind, found.ranks, found.location) for found in run.diagnoses(session)]


def test_a_verdict_does_not_reach_the_next_world_of_the_same_processes(torchrun):
    assert summary(torchrun, "three_worlds") == [("hang", (1,), "job.py:10")], torchrun.output
    assert len(torchrun.of(Collective, "three_worlds")) == 2


def test_a_rank_of_torchrun_ends_before_it_joins_and_those_of_an_earlier_run_do_not_count(torchrun):
    assert summary(torchrun, "never_joins") == [("hang", (1,), "job.py:16")]


def test_torchrun_tells_a_dead_rank_from_those_that_it_stopped(torchrun):
    assert [found.message for found in torchrun.diagnoses("dies")] == [
        "Rank 1 exited with status 3, which stopped the job."
    ]


def test_a_spawned_rank_raises(simulate, tmp_path):
    body = """\
def worker(rank):
    dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    assert rank == 0
    total()
if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, nprocs=2)
"""
    write_job(tmp_path, body)
    assert summary(simulate("job.py", root=tmp_path, PYTHONHASHSEED="0")) == [
        ("crash", (1,), "job.py:6")
    ]


def test_two_nodes_of_torchrun_share_the_cluster(simulate, tmp_path):
    write_job(tmp_path, 'dist.init_process_group("nccl")\ndist.all_reduce(torch.ones(1).cuda())\n')
    (tmp_path / "nodes.py").write_text("""\
import multiprocessing, os, socket, sys
from torch.distributed.run import main
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    options = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={probe.getsockname()[1]}".split()
nodes = []
for node, os.environ["CUDA_VISIBLE_DEVICES"] in enumerate(["0", "8"]):
    arguments = [*options, f"--node-rank={node}", "job.py"]
    nodes.append(multiprocessing.get_context("fork").Process(target=main, args=[arguments]))
    nodes[-1].start()
sys.exit(any([node.join() or node.exitcode for node in nodes]))
""")
    run = simulate("nodes.py", root=tmp_path, gpus=16)
    assert run.status == 0, run.output
    assert [each.ranks for each in run.of(Collective)] == [(0, 1)]
    assert {each.device for each in run.of(DeviceUse)} == {0, 8}


def test_without_gpus_torch_is_as_it_was_and_gloo_is_still_diagnosed(simulate, tmp_path):
    body = """\
def worker(rank):
    dist.init_process_group(None, f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    dist.barrier()
    if rank:
        dist.all_reduce(torch.ones(1))
print("sees", torch.cuda.is_available(), dist.is_nccl_available(), torch.version.cuda, flush=True)
torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")
"""
    write_job(tmp_path, body)
    with Cluster(2, tmp_path) as cluster:
        variables = simulate.variables | cluster.environment_without_gpus
        variables["CUDA_VISIBLE_DEVICES"] = ""
        command = [sys.executable, "job.py"]
        ended = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
        )
        found = [each.diagnosis for each in cluster.events()]
    assert [(each.kind, each.ranks, each.location) for each in found] == [
        ("hang", (0,), "job.py:8")
    ]
    cuda = runpy.run_path(Path(find_spec("torch").origin).with_name("version.py"))["cuda"]
    assert ended.stdout == f"sees False {bool(cuda)} {cuda}\n"
