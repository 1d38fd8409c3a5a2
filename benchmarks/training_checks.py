"""What the training checks cost: each job's CPU time with them, over the same without.

A job is two ranks of DDP and AdamW, from joining their group to leaving it. Its time includes the
hub's. The two sides take turns, and the least of their runs counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Layers, width, tokens and steps.
JOBS = {
    "2 layers of width 16, 4 steps": (2, 16, 8, 4),
    "2 layers of width 16, 100 steps": (2, 16, 8, 100),
    "4 layers of width 256, 4 steps": (4, 256, 256, 4),
}


def train(rank: int, store: str, layers: int, width: int, tokens: int, steps: int) -> None:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    blocks = (torch.nn.TransformerEncoderLayer(width, 2, 4 * width, 0) for _ in range(layers))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*blocks).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(tokens // 2, 2, width, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def time_jobs(repeats: int) -> None:
    import gc

    import psutil
    import torch._dynamo
    import torch.multiprocessing

    def seconds() -> float:
        return sum(os.times()[2:4]) + sum(psutil.Process(os.getppid()).cpu_times()[:2])

    gc.freeze()
    for job in JOBS.values():
        times = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder:
                start = seconds()
                torch.multiprocessing.start_processes(
                    train, (f"{folder}/store", *job), 2, start_method="fork"
                )
                time.sleep(0.05)  # for the hub's last messages
                times.append(seconds() - start)
        print(min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        time_jobs(repeats=3)
        return
    times: dict[str, list[list[float]]] = {"true": [], "false": []}
    command = ["fastci", "sim", "--", sys.executable, Path(__file__).resolve(), "--inside"]
    for setting in [*times] * options.turns:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pyproject.toml").write_text(f"[tool.fastci]\ncheck-training = {setting}")
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            done = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, check=True
            )
        times[setting].append([*map(float, done.stdout.split())])
    for name, on, off in zip(
        JOBS, *(map(min, *side, side[0]) for side in times.values()), strict=True
    ):
        print(f"{name}: {on:.2f} s against {off:.2f} s, a ratio of {on / off:.2f}")


if __name__ == "__main__":
    main()
