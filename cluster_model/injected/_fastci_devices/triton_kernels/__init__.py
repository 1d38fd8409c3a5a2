"""Runs Triton's kernels on simulated GPUs, through its interpreter.

Kernels stay the `JITFunction`s that they are on a GPU, and TRITON_INTERPRET stays unset, so a
project takes the paths that it takes there. Only a launch imports the interpreter.
"""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

from _fastci_devices import settings


def adapt(triton: Any) -> None:
    kernel, tuner = triton.runtime.JITFunction, triton.runtime.Autotuner
    kernel.run = lambda *arguments, **options: _part("launch").launch(*arguments, **options)
    kernel.__call__ = lambda *arguments, **options: _part("language").call(*arguments, **options)
    kernel.__get__ = _as_method
    # The first configuration that is left after pruning wins, on the base and on the head alike.
    tuner._bench = lambda *_, **__: [0.0] * 3
    tuner.check_disk_cache = lambda self, key, configs, benchmark: bool(benchmark())
    triton.runtime.driver.set_active(_Driver())
    extra = "triton.language.extra"
    for module in map(import_module, (f"{extra}.libdevice", f"{extra}.cuda.libdevice")):
        _replace_functions(module)


def _part(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def _as_method(kernel: Any, owner: object, _: object = None) -> Any:
    """As in `x.sum()`."""
    return MethodType(kernel, owner) if type(owner).__module__.startswith("triton.lang") else kernel


def _replace_functions(libdevice: ModuleType) -> None:
    def call(name: str, *arguments: object, **_: object) -> object:
        return _part("libdevice").call(name, *arguments)

    for name, function in list(vars(libdevice).items()):
        if callable(function) and getattr(function, "__module__", "") == libdevice.__name__:
            setattr(libdevice, name, functools.partial(call, name))


class _Driver:
    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def is_active(self) -> bool:
        return True

    def get_device_interface(self) -> Any:
        return import_module("torch").cuda

    def get_current_device(self) -> int:
        return int(self.get_device_interface().current_device())

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_active_torch_device(self) -> Any:
        return import_module("torch").device("cuda", self.get_current_device())

    def get_current_stream(self, device: int) -> int:
        return int(self.get_device_interface().current_stream(device).cuda_stream)

    def get_device_capability(self, _: int | None = None) -> tuple[int, int]:
        return settings.gpu().capability

    def get_current_target(self) -> Any:
        major, minor = settings.gpu().capability
        return sys.modules["triton.backends.compiler"].GPUTarget("cuda", 10 * major + minor, 32)

    def get_benchmarker(self) -> Any:
        return import_module("triton.testing").do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, _: object) -> None:
        return None

    def _properties(self, _: int) -> dict[str, int]:
        model = settings.gpu()
        return {
            "max_shared_mem": model.shared_memory - 1024,
            "max_num_regs": 65536,
            "multiprocessor_count": model.multiprocessors,
            "warpSize": 32,
        }
