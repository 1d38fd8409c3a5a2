"""Simulated GPUs, in the project's interpreter. It needs only the standard library and torch.

The functions here are what FastCI's start-up code, fork server and pytest plugin call.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

_STOOD_IN_FOR = {
    "flash_attn": "flash-attn",
    "transformer_engine": "transformer-engine",
    **dict.fromkeys(("apex", "amp_C", "fused_weight_gradient_mlp_cuda"), "apex"),
}
_installed = False


def before_torch() -> None:
    """A CUDA wheel loads CUDA's runtime, and the first library to define a function wins."""
    from _fastci_devices.build import launches

    launches.intercept()


def install() -> None:
    """Simulate `torch.cuda` and "nccl", or with no GPUs only watch gloo. Import torch first."""
    global _installed
    if _installed:
        return
    _installed = True
    from _fastci_devices import settings
    from _fastci_devices.distributed import gloo, lifecycle, stores

    if settings.GPUS:
        _simulate_gpus()
    for part in (gloo, stores, lifecycle):
        part.install()


def _simulate_gpus() -> None:
    from _fastci_devices import settings
    from _fastci_devices.cuda import graphs, memory, peers, runtime, streams
    from _fastci_devices.distributed import nccl, world
    from _fastci_devices.kernels import jiterator, operators

    runtime.install(world.finish_all)
    for part in (memory, graphs, operators, jiterator, peers, streams, nccl):
        part.install()
    if settings.CHECKS_TRAINING:
        from _fastci_devices import training

        training.install()


def watch_imports(after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    """As a process starts. Each library is adapted only if the project imports it."""
    if os.environ.get("FASTCI_GPUS") == "0":
        return
    after_import("torch.utils.cpp_extension", _guard_extensions)
    after_import("triton", _adapt_triton)
    after_import("numpy.random.bit_generator", _adapt_numpy)
    for name in "deepspeed.ops.op_builder.builder", "op_builder.builder":
        after_import(name, _adapt_deepspeed)
    sys.meta_path.insert(0, _StandIns)  # type: ignore[arg-type]


class _StandIns:
    @staticmethod
    def find_spec(name: str, *_: object) -> object:
        if name not in _STOOD_IN_FOR:
            return None
        from _fastci_devices import libraries

        return libraries.find_spec(name, _STOOD_IN_FOR[name])

    @staticmethod
    def find_distributions(context: object = None) -> list[object]:
        from _fastci_devices import libraries

        return libraries.distributions(getattr(context, "name", None))


def _adapt_triton(triton: ModuleType) -> None:
    from _fastci_devices import triton_kernels

    triton_kernels.adapt(triton)


def _adapt_numpy(bit_generator: ModuleType) -> None:
    from _fastci_devices import numpy_entropy

    numpy_entropy.adapt(bit_generator)


def _adapt_deepspeed(builder: ModuleType) -> None:
    import torch  # noqa: F401  # the devices come in with it, and must be first

    from _fastci_devices.libraries import deepspeed_ops

    deepspeed_ops.adapt(builder)


def _guard_extensions(cpp_extension: object) -> None:
    from _fastci_devices import torch_private

    torch_private.refuse_cuda_sources(cpp_extension)


def reread_settings() -> None:
    """In a fork that has taken on the variables of a new process."""
    from _fastci_devices import settings

    settings.reread()


def import_torch_again() -> None:
    """In such a fork, as its program imports torch."""
    from _fastci_devices.cuda import runtime

    runtime.count_devices()
    if training := sys.modules.get("_fastci_devices.training"):
        training.seed_launched_script()


def join_launch(number: int) -> None:
    """In ranks that have no parent in common."""
    from _fastci_devices import settings

    settings.parent = -number


def forget_fork() -> None:
    """In a fork that goes on as the process that it was copied from."""
    if _installed:
        from _fastci_devices.cuda import runtime

        runtime.forget_fork()


def end_test() -> None:
    """In a pytest. The ranks that a test starts end their own part."""
    if training := sys.modules.get("_fastci_devices.training"):
        training.finish()


def pause(error: BaseException | None) -> bool:
    """This rank has finished a test, and waits for the others. False if a fault ended its job."""
    if not _installed:
        return True
    from _fastci_devices.distributed import world

    return world.pause_all(error)
