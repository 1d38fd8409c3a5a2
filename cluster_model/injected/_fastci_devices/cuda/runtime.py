"""Points `torch.cuda` at the compiled device. It is the same on CPU and CUDA wheels."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from _fastci_devices import device_properties, settings, torch_private
from _fastci_devices.build import native
from _fastci_devices.cuda import graphs
from _fastci_devices.hub import connection
from _fastci_devices.kernels import inductor

on_start: list[Callable[[], None]] = []
on_use: list[Callable[[int], None]] = []  # of a GPU, for the first time in a test
_fixed: list[int] | None = None  # CUDA reads CUDA_VISIBLE_DEVICES once, as it initialises
_has_asked_driver = _is_bad_fork = _has_used_gpu = False


def install(finish_communication: Callable[[], None]) -> None:
    def synchronize(*_: object) -> None:
        if graphs.is_capturing():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        finish_communication()
        native.library.fastci_synchronize()

    native.serve("use(int device) -> ()", _use)
    native.library.fastci_install(settings.gpu().memory)
    count_devices()
    os.register_at_fork(after_in_child=_after_fork)
    torch_private.replace_cuda_runtime(
        initialise=_initialise,
        count_by_driver=_count_by_driver,
        count_by_nvml=lambda: len(visible()),
        synchronize=synchronize,
        properties=_properties,
        is_bad_fork=lambda: _is_bad_fork,
    )
    vars(torch.version)["cuda"] = torch.version.cuda or device_properties.CUDA_VERSION
    torch_private.replace_cudnn(device_properties.CUDNN_VERSION)
    torch_private.compile_without_gpu_code(lambda: _has_used_gpu, inductor.rewrite)
    torch_private.run_backward_in_calling_thread()
    for module in torch.cuda, torch.cuda.streams:
        vars(module).update(Stream=Stream, Event=Event)
    if not torch_private.IS_CUDA_BUILD:
        _add_tensor_types()


def count_devices() -> None:
    """As torch is imported. A rank starts afresh, whatever the fork server behind it has asked."""
    global _has_asked_driver, _is_bad_fork
    _has_asked_driver = _is_bad_fork = False
    native.library.fastci_set_gpus(len(visible()))


def map_meter() -> None:
    native.library.fastci_map_meter(os.fsencode(settings.meter()))


def visible() -> list[int]:
    """The cluster's index of each device that this process sees."""
    if _fixed is not None:
        return _fixed
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or (not listed and settings.REAL_GPUS_HIDDEN):
        return list(range(settings.GPUS))
    named = (device_properties.index_of(name.strip(), settings.GPUS) for name in listed.split(","))
    indices = list(takewhile(lambda index: index >= 0, named))
    return indices if len(set(indices)) == len(indices) else []


def _count_by_driver() -> int:
    """`is_available()` comes here. A fork made from now on cannot use a GPU."""
    global _has_asked_driver
    _has_asked_driver = True
    return len(visible())


def _initialise() -> None:
    global _fixed
    if not _count_by_driver():
        raise RuntimeError("No CUDA GPUs are available")
    _fixed = visible()
    native.library.fastci_set_gpus(len(_fixed))
    map_meter()
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(_fixed)))
    vars(torch.cuda)["default_generators"] = generators
    for tell in on_start:
        tell()


def _use(device: int) -> None:
    global _has_used_gpu
    _has_used_gpu = True
    if _is_bad_fork:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method"
        )
    connection.tell_once("use", device=visible()[device])
    for tell in on_use:
        tell(visible()[device])


def forget_fork() -> None:
    global _is_bad_fork
    _is_bad_fork = False


def _after_fork() -> None:
    global _is_bad_fork
    _is_bad_fork = _has_asked_driver
    native.library.fastci_forget_use()


def _properties(index: int) -> SimpleNamespace:
    model = settings.gpu()
    return SimpleNamespace(
        name=model.name,
        gcnArchName=model.name,
        uuid=device_properties.uuid_of(visible()[index]).removeprefix("GPU-"),
        pci_domain_id=0,
        pci_bus_id=visible()[index] + 1,
        pci_device_id=0,
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=model.memory,
        multi_processor_count=model.multiprocessors,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=model.shared_memory - 1024,
        shared_memory_per_multiprocessor=model.shared_memory,
        L2_cache_size=model.l2_cache,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *arguments: Any, device: Any = None, **options: Any) -> Any:
        return torch.empty(0, dtype=cls.dtype, device=device or "cuda").new(*arguments, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__


def _add_tensor_types() -> None:
    """A CPU wheel's `torch.cuda.FloatTensor` and its kin refuse to be called."""
    for kind in (
        "BFloat16",
        "Bool",
        "Byte",
        "Char",
        "Double",
        "Float",
        "Half",
        "Int",
        "Long",
        "Short",
    ):
        facts = {"dtype": getattr(torch, f"{kind}Tensor").dtype, "is_cuda": True}
        setattr(torch.cuda, f"{kind}Tensor", _TensorType(f"torch.cuda.{kind}Tensor", (), facts))


# torch.Stream and torch.Event go through the compiled guard; torch.cuda's do not.
class Stream(torch.Stream):
    _priorities: ClassVar[dict[int, int]] = {}  # by id, since several objects stand for one stream

    def __new__(cls, device: object = None, priority: int = 0, **ids: int) -> Any:
        new: Any = super().__new__
        if ids:
            return new(cls, **ids)
        index = torch_private.device_index(device)
        stream = new(cls, torch.device("cuda", index), priority=priority)
        least, greatest = cls.priority_range()
        cls._priorities[stream.stream_id] = min(max(priority, greatest), least)
        return stream

    @property
    def priority(self) -> int:
        return self._priorities.get(self.stream_id, 0)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    _timed: bool
    _recorded: float | None = None

    def __new__(cls, enable_timing: bool = False, *_: bool, **__: bool) -> Any:
        new: Any = super().__new__
        event = new(cls, "cuda", enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()
        super().record(stream)

    def elapsed_time(self, other: Any) -> float:  # torch.Event's refuses a subclass
        if not (self._timed and other._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded is None or other._recorded is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(other._recorded - self._recorded) * 1000
