import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import get_args

import pytest
import torch

from forestcoll import Collective, Topology, double_binary_tree, executor, ring, solve
from forestcoll.executor import Executor

from .networks import boxes, random_cycles


def run(schedule, inputs, op="sum"):
    """Run each rank in a thread. Nothing is buffered: a send ends only when it is received."""
    size, data = len(inputs), json.loads(schedule.to_json())
    wires = {pair: (queue.Queue(), queue.Queue()) for pair in product(range(size), repeat=2)}

    def act(rank):
        def exchange(sends, receives):
            for peer, tensor in sends.items():
                wires[rank, peer][0].put(tensor)
            for peer, tensor in receives.items():
                tensor.copy_(wires[peer, rank][0].get(timeout=20).view(tensor.shape))
                wires[peer, rank][1].put("received")
            for peer in sends:
                wires[rank, peer][1].get(timeout=20)

        return Executor(data, rank=rank, exchange=exchange).run(inputs[rank], op)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(act, range(size)))


def check(schedule, rows):
    size = len(schedule.gpus)
    inputs = torch.randint(1 << 40, (size, size * rows, 3), generator=torch.manual_seed(rows))
    before, total = inputs.clone(), inputs.sum(0)
    root = schedule.gpus.index(schedule.phases[0].trees[0].root)
    for rank, result in enumerate(run(schedule, inputs)):
        expected = {
            "allgather": inputs.flatten(0, 1),
            "reduce-scatter": total[rank * rows : (rank + 1) * rows],
            "allreduce": total,
            "broadcast": inputs[root],
            "reduce": total if rank == root else result,
        }
        assert torch.equal(result, expected[schedule.collective])
    assert torch.equal(inputs, before)


@pytest.mark.parametrize("collective", get_args(Collective))
def test_schedules_of_random_graphs_give_the_right_tensors(collective, monkeypatch):
    monkeypatch.setattr(executor, "_PIECE_BYTES", 1000)
    for seed in range(12):
        check(solve(Topology(**random_cycles(seed)), collective), rows=seed)


def test_baselines_give_the_right_tensors():
    check(ring(Topology(**boxes(2)), "allreduce", channels=2), rows=5)
    check(double_binary_tree(Topology(**boxes(2)), channels=3), rows=5)


@pytest.mark.parametrize(
    ("op", "result"),
    {"avg": 4, "product": 18, "min": 3, "max": 6, "band": 2, "bor": 7, "bxor": 5}.items(),
)
def test_each_operation_on_a_scalar(op, result):
    pair = Topology([(0, 0), (0, 1)], [], [((0, 0), (0, 1), 1), ((0, 1), (0, 0), 1)])
    assert run(solve(pair, "allreduce"), torch.tensor([3, 6]), op) == [result, result]


def test_bad_calls_are_refused_before_anything_is_sent():
    schedule = json.loads(solve(Topology(**boxes(1)), "reduce-scatter").to_json())
    with pytest.raises(ValueError, match="format 2, not 1"):
        Executor({**schedule, "format": 2})
    with pytest.raises(ValueError, match="rank 8 is not one of the schedule's 8"):
        Executor(schedule, rank=8, exchange=pytest.fail)
    first = Executor(schedule, rank=0, exchange=pytest.fail)
    with pytest.raises(ValueError, match=r"cannot divide shape \[9\] among 8 ranks"):
        first.run(torch.ones(9))
    with pytest.raises(ValueError, match="unknown operation 'mean'"):
        first.run(torch.ones(8), "mean")


JOB = """
import json, runpy, sys
import torch, torch.distributed as dist
Executor = runpy.run_path(sys.argv[1])["Executor"]

def act(rank):
    dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=4)
    group = dist.new_group([1, 2, 3])
    schedules = json.load(open("schedules.json"))
    if rank:
        own = torch.arange(12.0).view(2, 6).t() ** rank
        outputs = {name: Executor(each, group).run(own) for name, each in schedules.items()}
        torch.save(outputs, f"{rank}.pt")
    dist.barrier()

torch.multiprocessing.start_processes(act, nprocs=4, start_method="fork")
assert "forestcoll" not in sys.modules
"""


def test_a_gloo_subgroup_runs_the_file_loaded_by_its_path(tmp_path, monkeypatch):
    topology, group = Topology(**boxes(2)), ["g0", "g1", "g8"]
    schedules = {
        name: json.loads(solve(topology, name, gpus=group).to_json())
        for name in get_args(Collective)
    }
    (tmp_path / "schedules.json").write_text(json.dumps(schedules))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", JOB, executor.__file__, tmp_path / "store"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    inputs = [torch.arange(12.0).view(2, 6).t() ** rank for rank in (1, 2, 3)]
    outputs = [torch.load(tmp_path / f"{rank}.pt") for rank in (1, 2, 3)]
    assert torch.equal(outputs[0]["reduce"], sum(inputs))
    for output, shard in zip(outputs, sum(inputs).chunk(3), strict=True):
        assert torch.equal(output["allgather"], torch.cat(inputs))
        assert torch.equal(output["reduce-scatter"], shard)
        assert torch.equal(output["allreduce"], sum(inputs))
        assert torch.equal(output["broadcast"], inputs[0])
