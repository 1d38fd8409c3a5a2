"""Checks, on two devices, that this torch takes the simulation. It runs once for each torch."""

import sys


def main() -> None:
    import torch

    import _fastci_devices

    if not torch.distributed.is_available():
        _give_up(
            f"torch {torch.__version__} was built without torch.distributed. Use another build."
        )
    from _fastci_devices.build.compiler import CannotCompile, build_driver

    try:
        build_driver()
        _fastci_devices.install()
    except CannotCompile as error:
        _give_up(str(error))
    _check_devices()
    _check_nccl()


def _give_up(message: str) -> None:
    print(f"fastci: {message}")
    sys.exit(1)


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"{what} is {found!r}, not {wanted!r}")


def _check_devices() -> None:
    import torch

    _expect("the number of devices", torch.cuda.device_count(), 2)
    weight = torch.tensor([1.0, 2.0], device="cuda:1", requires_grad=True)
    (gradient,) = torch.autograd.grad(weight.square().sum(), weight)
    _expect("a gradient", (str(gradient.device), gradient.tolist()), ("cuda:1", [2.0, 4.0]))
    _expect("the memory in use", torch.cuda.memory_allocated(1), 1024)
    _expect("whether pinned memory is pinned", torch.ones(1).pin_memory().is_pinned(), True)
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        draws.append(torch.rand(4, device="cuda").tolist())
    _expect("a seeded draw", draws[1], draws[0])


def _check_nccl() -> None:
    import torch
    import torch.distributed as dist

    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    gathered = torch.zeros(2, device="cuda")
    dist.all_gather([gathered], torch.ones(2, device="cuda"))
    _expect("a gathered tensor", gathered.tolist(), [1.0, 1.0])
    dist.destroy_process_group()
