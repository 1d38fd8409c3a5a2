"""Simulated GPUs, in the project's interpreter. It needs only the standard library and torch."""

_installed = False


def install() -> None:
    """Simulate `torch.cuda` and the "nccl" backend. Call it after `import torch`."""
    global _installed
    if _installed:
        return
    _installed = True
    from _fastci_devices import (
        cuda,
        forking,
        gloo,
        lifecycle,
        memory,
        nccl,
        operators,
        peers,
        stores,
        streams,
    )

    for part in (cuda, memory, operators, peers, streams, nccl, gloo, stores, lifecycle, forking):
        part.install()


def guard_extensions(cpp_extension: object) -> None:
    """Call it after `import torch.utils.cpp_extension`, which is too slow to do unasked."""
    from _fastci_devices import torch_private

    torch_private.refuse_cuda_sources(cpp_extension)


def before_tests() -> None:
    """pytest has collected. `warm.py` replaces this in a rank that it has forked."""


def pause(error: BaseException | None) -> bool:
    """This rank has finished a test, and waits for the others. False if a fault ended its job."""
    if not _installed:
        return True
    from _fastci_devices import world

    return world.pause_all(error)
