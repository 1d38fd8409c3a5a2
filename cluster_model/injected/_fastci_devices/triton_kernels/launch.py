"""A launch: its programs run one after another, on the tensors' own memory."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import native
from _fastci_devices.cuda import graphs, streams
from _fastci_devices.triton_kernels import language
from _fastci_devices.triton_kernels.accesses import Accesses
from _fastci_devices.triton_kernels.language import interpreter, tl
from _fastci_devices.triton_kernels.numbers import np

_OPTIONS = {
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "debug", "enable_fp_fusion", "extern_libs"),
    *("launch_cooperative_grid", "launch_pdl", "sanitize_overflow", "ir_override", "cluster_dims"),
    *("num_buffers_warp_spec", "num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"),
    *("instrumentation_mode", "enable_reflect_ftz", "ptx_options", "ptx_version"),
}
_MOST_PROGRAMS = (1 << 31) - 1, 65535, 65535
_lock = threading.Lock()  # the interpreter has one builder

# It does nothing, but the training checks see a kernel that used those bytes on this stream.
native.serve("triton_kernel(Tensor[] reads, Tensor(a!)[] writes) -> ()", lambda *_: None)
_note_kernel: Any = torch.ops._fastci.triton_kernel


class Compiled(SimpleNamespace):
    """What a launch returns. Some projects size their grid by it, or launch it again."""

    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def _init_handles(self) -> None:
        return None

    def __getitem__(self, grid: Any) -> Any:
        return lambda *given, stream=None: launch(
            self.kernel, *given, grid=grid, warmup=False, **dict(self.constants(len(given)))
        )

    def constants(self, given: int) -> Iterator[tuple[str, object]]:
        return ((p.name, self.values[p.name]) for p in self.kernel.params[given:] if p.is_constexpr)


def launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Compiled:
    for hook in kernel.pre_run_hooks:
        hook(*arguments, **options)
    if unknown := options.keys() - _OPTIONS - set(kernel.arg_names):
        raise KeyError(f"Keyword argument {min(unknown)} was specified but unrecognised")
    named = {name: options[name] for name in options if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*arguments, **named)
    bound.apply_defaults()
    values = bound.arguments
    if not warmup:
        sizes = (*map(int, grid(dict(values)) if callable(grid) else grid), 1, 1)[:3]
        if any(size > most for size, most in zip(sizes, _MOST_PROGRAMS, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        tensors = list(_tensors_among(kernel, values))
        graphs.launch(functools.partial(_run, kernel, values, tensors, sizes))
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr}
    metadata = SimpleNamespace(
        shared=1024, num_warps=options.get("num_warps", 4), name=kernel.__name__
    )
    return Compiled(kernel=kernel, values=constants, metadata=metadata, name=kernel.__name__)


def _tensors_among(kernel: Any, values: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for place, parameter in enumerate(kernel.params):
        waiting = [] if parameter.is_constexpr else [values[parameter.name]]
        for value in waiting:
            if isinstance(value, Tensor):
                if value.numel() and not value.is_cuda and not value.is_pinned():
                    raise ValueError(
                        f"Pointer argument (at {place}) cannot be accessed from Triton "
                        "(cpu tensor?)"
                    )
                yield parameter.name, value
            elif isinstance(value, tuple):
                waiting += value
            elif hasattr(value, "base"):  # a descriptor, or a tensor under another type
                waiting.append(value.base)


def _run(
    kernel: Any, values: dict[str, Any], tensors: list[tuple[str, Tensor]], sizes: tuple[int, ...]
) -> None:
    function = language.runnable(kernel.fn)
    if streams.deferred:  # communication may have yet to fill them
        with native.internal():
            _note_kernel([each for _, each in tensors if each.is_cuda], [])
    with _lock:
        with torch_private.as_kernel(), native.internal(), np.errstate(all="ignore"):
            accesses = Accesses(kernel.__name__, tensors)
            given = {p.name: _argument(p, values[p.name]) for p in kernel.params}
            builder = interpreter.interpreter_builder
            builder.set_grid_dim(*sizes)
            for program in itertools.product(*map(range, reversed(sizes))):
                builder.set_grid_idx(*reversed(program))
                function(**given)
        if accesses.follows_pointers:
            native.library.fastci_stop_following_garbage()
        with torch_private.plain_tensors():
            if any(used := [accesses.used(written) for written in (False, True)]):
                _note_kernel(*used)


def _argument(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr or value is None:
        return value
    declared = getattr(parameter, "annotation_type", "")
    if declared and isinstance(value, (int, float)):
        return language.scalar(value, tl.str_to_ty(declared, *[None] * _takes_context()))
    if isinstance(value, (bool, float)):
        return language.scalar(value, tl.float32 if isinstance(value, float) else tl.int1)
    if isinstance(value, (list, dict, set)):
        raise TypeError(f"Unsupported type: {type(value)}")
    return interpreter._implicit_cvt(value)


@functools.cache
def _takes_context() -> bool:
    return len(inspect.signature(tl.str_to_ty).parameters) > 1


torch_private.hide_from_dynamo(launch)
