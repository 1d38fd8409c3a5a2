"""Runs each scenario of some modules in forked ranks.

A scenario's name is its FASTCI_SESSION. The last line of output holds what each one raised.
"""

import importlib
import json
import os
import socket
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def scenario(ranks=1, backend="nccl"):
    """With no backend, it gets a process but no process group. "bound" is NCCL with `device_id`."""

    def mark(body):
        body.launch = ranks, backend
        return body

    return mark


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join(rank, backend="nccl", store=None):
    """Uses a file unless `store` is "tcp"."""
    url = "env://" if store == "tcp" else f"file://{os.environ['FOLDER']}/{store or 'store'}"
    torch.cuda.set_device(rank)
    options = {"backend": backend, "rank": rank, "world_size": int(os.environ["WORLD_SIZE"])}
    if backend == "bound":
        options.update(backend="nccl", device_id=torch.device("cuda", rank))
    dist.init_process_group(init_method=url, **options)


def connected(group=None):
    """A group's first use blocks the host, and later ones do not."""
    dist.barrier(group)
    return group


def two_groups():
    return [connected(dist.new_group()), connected(dist.new_group())]


def worker(rank, body, backend):
    if backend:
        join(rank, backend)
    body(*[rank][: body.__code__.co_argcount])
    if dist.is_initialized():
        dist.destroy_process_group()


def launch(name, body):
    ranks, backend = body.launch
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FASTCI_SESSION=name, FOLDER=folder, WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        try:
            mp.start_processes(worker, (body, backend), ranks, start_method="fork")
        except (mp.ProcessRaisedException, mp.ProcessExitedException, EOFError) as error:
            return str(error)  # the last, if gloo aborts a rank as that writes down its error
    return None


if __name__ == "__main__":
    bodies = {k: v for name in sys.argv[1:] for k, v in vars(importlib.import_module(name)).items()}
    errors = {name: launch(name, body) for name, body in bodies.items() if hasattr(body, "launch")}
    print("errors:", json.dumps(errors))
