"""CUDA graphs. A capture notes each kernel with the memory that it uses, and leaves no effect.

A replay runs those kernels on the same memory, whatever Python's names now stand for.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from _fastci_devices import torch_private
from _fastci_devices.build import native

_ONLY_ALLOCATE = ("empty", "new_empty", "resize_", "set_", "record_stream", "_local_scalar_dense")
_capturing: CUDAGraph | None = None
_pools = itertools.count(1)


def install() -> None:
    torch_private.replace_graphs(CUDAGraph, is_capturing, lambda: (0, next(_pools)))


def is_capturing() -> bool:
    """Any stream but the default one is taken to have joined the capture."""
    return bool(_capturing and torch.cuda.current_stream().stream_id)


def launch(kernel: Callable[[], object]) -> None:
    """For one that is no operator of torch's."""
    if _capturing and is_capturing():
        _capturing.kernels.append(kernel)
    else:
        kernel()


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self.kernels: list[Callable[[], object]] = []
        self._pool: tuple[int, int] | None = None
        self._memory: dict[int, _Memory] = {}
        self._is_captured = False

    def capture_begin(
        self, pool: Any = None, capture_error_mode: str = "global", **_: object
    ) -> None:
        global _capturing
        if self._is_captured:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        if not torch.cuda.current_stream().stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool, self._exit, _capturing = pool or (next(_pools), 0), ExitStack(), self
        self._exit.enter_context(torch_private.intercepting(self._capture))
        native.library.fastci_set_capturing(True)

    def capture_end(self) -> None:
        global _capturing
        if _capturing is not self:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._exit.close()
        native.library.fastci_set_capturing(False)
        _capturing, self._is_captured = None, True
        with native.internal():
            native.library.fastci_synchronize()  # no kernel of the capture has really run

    def replay(self) -> None:
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with torch_private.as_kernel():
            for memory in self._memory.values():
                memory.check()
            for kernel in self.kernels:
                launch(kernel)

    def pool(self) -> tuple[int, int]:
        if not self._is_captured or not self._pool:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def instantiate(self) -> None:
        return None

    def register_generator_state(self, _: torch.Generator) -> None:
        return None

    def enable_debug_mode(self) -> None:
        return None

    def debug_dump(self, _: str) -> None:
        raise NotImplementedError("This needs a real GPU: a simulated graph has no DOT file")

    def _capture(self, op: Any, *arguments: Any, **options: Any) -> object:
        """The kernel does run, since its results must have shapes. What it wrote is put back."""
        given, name = _tensors((arguments, options)), op._schema.name.partition("::")[2]
        if any(torch_private.is_subclass(each) for each in given):
            return NotImplemented
        is_on_gpu = any(each.is_cuda for each in given) or "cuda" in str(options.get("device"))
        if not is_on_gpu or not is_capturing() or op.is_view or name.startswith(_ONLY_ALLOCATE):
            return self._own(op(*arguments, **options), given)
        written = given if op.namespace == "c10d" else _written(op, arguments, options)
        generator = (
            options.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
        )
        state = generator.graphsafe_get_state() if generator.device.type == "cuda" else None
        with _undone(written, state):
            result = _completed(op(*arguments, **options))
        outputs = [each for each in _tensors(self._own(result, given)) if _is_new(each, given)]
        kept: tuple[Any, Any, Any] = torch_private.map_tensors(
            self._keep, (arguments, options, outputs)
        )
        self.kernels.append(functools.partial(_replay, op, *kept, generator, state))
        with native.internal():
            for each in outputs:
                _spoil(each)
        return result

    def _own(self, result: object, given: list[Tensor]) -> object:
        """What is allocated during a capture belongs to the graph's pool."""
        for each in _tensors(result):
            if each.is_cuda and _is_new(each, given):
                self._memory[_key(each)] = _Memory(each, is_own=True)
        return result

    def _keep(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:  # a number is part of the launch, and pinned memory is read anew
            return tensor if tensor.is_pinned() else tensor.clone()
        memory = self._memory.get(_key(tensor)) or _Memory(tensor, is_own=False)
        return self._memory.setdefault(_key(tensor), memory).view(tensor)


class _Memory:
    """A storage that the graph knows only by its address."""

    def __init__(self, tensor: Tensor, is_own: bool) -> None:
        self._is_own, self._address = is_own, tensor.untyped_storage().data_ptr()
        self._views = [_alias(tensor)]

    def view(self, tensor: Tensor) -> Tensor:
        self._views.append(_alias(tensor))
        return self._views[-1]

    def check(self) -> None:
        if self._views[0].untyped_storage().data_ptr() != self._address:
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered (a graph uses a storage that "
                "was resized after the capture)"
            )
        if not self._is_own and torch_private.users_of_storage(self._views[0]) <= len(self._views):
            for each in self._views:  # it was freed, so a GPU would find another tensor there
                _spoil(each)


def _replay(
    op: Any, arguments: Any, options: Any, outputs: list[Tensor], generator: Any, state: Any
) -> None:
    now = state and generator.graphsafe_get_state()
    with ExitStack() as stack:
        if state:
            generator.graphsafe_set_state(state)
            stack.callback(generator.graphsafe_set_state, now)
        results = _tensors(_completed(op(*arguments, **options)))
    given = _tensors((arguments, options))
    for output, result in zip(outputs, (r for r in results if _is_new(r, given)), strict=True):
        output.copy_(result, non_blocking=True)


@contextmanager
def _undone(written: list[Tensor], state: Any) -> Iterator[None]:
    with native.internal():
        saved = [each.cpu().clone() for each in written]
    offset = state and state.get_offset()
    try:
        yield
    finally:
        if state:
            state.set_offset(offset)
        with native.internal():
            for each, values in zip(written, saved, strict=True):
                if each.shape == values.shape:  # or it is an `out=` that has been resized
                    each.copy_(values)


def _completed(result: Any) -> Any:
    """A collective is waited for at once."""
    for each in result if isinstance(result, (tuple, list)) else [result]:
        torch_private.wait_if_work(each)
    return result


def _written(op: Any, arguments: Any, options: Any) -> list[Tensor]:
    named = (
        dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | options
    )
    changes = {each.name for each in op._schema.arguments if each.is_write}
    # Batch norm does not declare its statistics.
    return _tensors([named[n] for n in named if n in changes or n.startswith("running_")])


def _spoil(tensor: Tensor) -> None:
    if tensor.is_floating_point() and tensor.layout == torch.strided and 0 not in tensor.stride():
        tensor.fill_(torch.nan)


def _alias(tensor: Tensor) -> Tensor:
    with native.internal():
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *geometry)


def _key(tensor: Tensor) -> int:
    return torch_private.storage_address(tensor.untyped_storage())


def _is_new(tensor: Tensor, given: list[Tensor]) -> bool:
    return _key(tensor) not in map(_key, given)


def _tensors(value: object) -> list[Tensor]:
    found: list[Tensor] = []
    torch_private.map_tensors(found.append, value)
    return found
