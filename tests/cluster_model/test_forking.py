"""A rank that is forked from a fork server sees what a new interpreter would."""

import json
import re
from typing import NamedTuple

import pytest

RANK = """\
import sys
had_torch = "torch" in sys.modules
import ctypes, json, os, random
if os.environ.get("LOCAL_RANK") == "2":
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
import numpy, torch
changed = False
class Finalised:
    def __del__(self, write=os.write):
        write(2, b"finalised\\n")
def in_sight():
    loaded = sorted(name for name in sys.modules if name.startswith(("torch", "numpy", "sympy")))
    packages = torch, torch.distributed, torch.fx.experimental, torch.utils, numpy
    return loaded, [sorted(vars(each).keys() - {"__warningregistry__"}) for each in packages]
def describe(rank):
    same = {
        "argv": sys.argv, "path": sys.path, "folder": os.getcwd(), "name": __name__, "file": __file__,
        "had_torch": had_torch, "changed": changed, "variable": os.environ["VARIABLE"],
        "is_child": open(f"/proc/{os.getppid()}/cmdline").read().endswith("zygote.py\\0"),
        "leads_session": os.getsid(0) == os.getpid(), "debug": str(torch.distributed.get_debug_level()),
        "gpus": torch.cuda.device_count(), "descriptors": len(os.listdir("/proc/self/fd")),
    }
    own = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    torch.manual_seed(0)
    same["had_dynamo"] = "torch._dynamo" in sys.modules
    same["in_sight"] = [in_sight()]
    if rank == 0 and "RANK" not in os.environ:
        for name in "sympy", "torch.fx.experimental.symbolic_shapes", "torch.distributed.tensor":
            __import__(name)
            same["in_sight"].append(in_sight())
        os.environ.update(TORCH_COMPILE_DISABLE="1", TORCHINDUCTOR_CACHE_DIR=f"{os.getcwd()}/cache")
        same["is_disabled"] = torch._dynamo.config.disable
        same["cache"] = torch._dynamo.package.DynamoCache._path_prefix
        same["in_sight"].append(in_sight())
    torch.nn.finalised = Finalised()
    is_fork = "_fastci.forkserver.server" in sys.modules
    os.write(1, f"rank: {json.dumps([rank, same, own, hash('order'), is_fork])}\\n".encode())
if __name__ == "__main__" and "RANK" in os.environ:
    describe(int(os.environ["RANK"]))
elif __name__ == "__main__":
    changed = True
    os.environ.update(CUDA_VISIBLE_DEVICES="0,1,2")
    torch.multiprocessing.spawn(describe, nprocs=2)
"""
TORCHRUN = "-m torch.distributed.run --nproc-per-node=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


class Ranks(NamedTuple):
    numbers: tuple
    seen: tuple
    draws: tuple
    hashes: tuple
    are_forks: tuple


@pytest.mark.parametrize(
    ("launcher", "seed", "size", "forks", "orders"),
    [("", "random", 2, 2, 2), (TORCHRUN, "7", 3, 2, 1)],
    ids=["spawn", "torchrun with a seed"],
)
def test_a_fork_is_like_a_new_process(simulate, tmp_path, launcher, seed, size, forks, orders):
    (tmp_path / "job.py").write_text(RANK)

    def ranks(fork_ranks):
        arguments = [*launcher.split(), "job.py", "an argument"]
        variables = {"VARIABLE": "value", "PYTHONHASHSEED": seed}
        run = simulate(*arguments, root=tmp_path, fork_ranks=fork_ranks, **variables)
        assert run.status == 0, run.output
        assert run.output.count("finalised") == size, run.output
        lines = re.findall(r"rank: (\[.*)", run.output)  # torch logs a line in several writes
        return Ranks(*zip(*sorted(map(json.loads, lines)), strict=True))

    new, forked = ranks(fork_ranks=False), ranks(fork_ranks=True)
    assert (sum(new.are_forks), sum(forked.are_forks)) == (0, forks)
    assert forked.seen == new.seen
    assert all(each["is_child"] for each in forked.seen)
    assert len({number for each in forked.draws for number in each}) == 3 * size
    assert len(set(forked.hashes)) == orders
    assert (forked.hashes == new.hashes) == (seed != "random")
