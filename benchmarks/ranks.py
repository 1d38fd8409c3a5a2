"""Times simulated GPUs beside plain torch: a test with many ranks, and one transformer layer.

Run it with `fastci` and torch installed. The peer of a simulated test is the same test on gloo.
Time is CPU seconds, and memory the peak of the proportional set size, each of all the processes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def train(rank, ranks, store):
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 64, device=device)).square().mean().backward()
        optimizer.step()
    weights = [torch.empty_like(model.module.weight) for _ in range(ranks)]
    dist.all_gather(weights, model.module.weight.detach())
    assert all(torch.equal(each, weights[0]) for each in weights)
    dist.destroy_process_group()


def cpu_seconds():
    """Of this process, its children living and dead, and the hub."""
    own = psutil.Process()
    top = own.parent() if "FASTCI_HUB" in os.environ else own
    return sum(sum(each.cpu_times()[:4]) for each in [top, *top.children(recursive=True)])


def session(ranks, tests):
    """Prints the CPU seconds of each test."""
    import torch.multiprocessing as mp

    seconds = []
    for _ in range(tests):
        with tempfile.TemporaryDirectory() as folder:
            start = cpu_seconds()
            mp.spawn(train, (ranks, f"{folder}/store"), ranks)
            seconds.append(cpu_seconds() - start)
    print(json.dumps(seconds))


def layer(width, rounds):
    """Prints a forward and backward pass on the GPU as a multiple of one on the CPU."""
    import torch

    def seconds(model, batch):
        start = time.perf_counter()
        model(batch).sum().backward()
        return time.perf_counter() - start

    torch.set_num_threads(1)
    both = [
        (
            torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0).to(device),
            torch.randn(128, 4, width, device=device),
        )
        for device in ("cuda", "cpu")
    ]
    print(statistics.median(seconds(*both[0]) / seconds(*both[1]) for _ in range(rounds)))


def measured(part, *numbers, gpus=0, watch_memory=False):
    """What the part printed, and the peak of memory. Watching that slows it."""
    simulator = ["fastci", "sim", f"--gpus={gpus}", "--"] if gpus else []
    command = [*simulator, sys.executable, __file__, "--part", part, *map(str, numbers)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.02)
        return json.loads(process.stdout.read()), peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs=3, help=argparse.SUPPRESS)
    if part := parser.parse_args().part:
        return {"session": session, "layer": layer}[part[0]](*map(int, part[1:]))

    gloo, simulated = (measured("session", 8, 3, gpus=gpus)[0] for gpus in (0, 8))
    plain = statistics.mean(gloo)
    print(f"8 ranks on gloo: {plain:.1f} s")
    for label, seconds in ("first", simulated[0]), ("later", statistics.mean(simulated[1:])):
        print(f"  simulated, {label} test: {seconds:.1f} s, {seconds / plain:.2f} of that")
    gloo, simulated = (measured("session", 8, 1, gpus=n, watch_memory=True)[1] for n in (0, 8))
    print(f"  memory: {gloo:.0f} MB on gloo, {simulated:.0f} MB simulated, {simulated / gloo:.2f}")
    (seconds,), memory = measured("session", 64, 1, gpus=64, watch_memory=True)
    print(f"64 simulated ranks: {seconds:.1f} s, {memory:.0f} MB")
    for width in (64, 256, 1024):
        ratio, _ = measured("layer", width, 30, gpus=1)
        print(f"A layer of width {width}: {ratio:.2f} of its time on the CPU")
    return None


if __name__ == "__main__":
    main()
