"""Short values that stand for objects whose state is not in what they refer to."""

from __future__ import annotations

import sys
from _thread import _local
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from ctypes import string_at
from itertools import count
from typing import Any, NamedTuple
from zlib import crc32

from _fastci.state.parts import class_in, label_of

_WHOLE_ARRAY_BYTES = 1 << 22
_SAMPLE = 1 << 12  # of the numbers in a larger array, and of the bytes at each end of a tensor


def tensor_class() -> Any:
    return class_in("torch", "Tensor")


class TensorStamp(NamedTuple):
    facts: object
    content: int  # for writes through `.data`, which torch does not count


def _tensor_stamp(tensor: Any) -> TensorStamp:
    core, content = sys.modules["torch"]._C, 0
    with core.DisableTorchFunction(), core._DisableTorchDispatch():
        writes = None if tensor.is_inference() else tensor._version
        has_grad = tensor.is_leaf and tensor.grad is not None
        with suppress(RuntimeError, TypeError):  # it is sparse, or only wraps others
            content = 0 if is_on_real_gpu(tensor) else crc32(ends_of(tensor, _SAMPLE))
        facts = writes, str(tensor.dtype), tensor.is_cuda, tensor.requires_grad, has_grad
    return TensorStamp(facts, content)


def is_on_real_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda) and "_fastci_devices" not in sys.modules


def ends_of(tensor: Any, most: int) -> bytes:
    """Straight from memory: the simulator would take a kernel of ours for one of the test's."""
    storage, shape = tensor.untyped_storage(), str(tuple(tensor.shape)).encode()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = (n * tensor.element_size() for n in (tensor.storage_offset(), last + 1))
    is_on_host = storage.device.type in ("cpu", "cuda") and storage.data_ptr()
    if not is_on_host or not tensor.numel() or start + size > storage.nbytes():  # FSDP frees them
        return shape
    first, length = storage.data_ptr() + start, min(size, most)
    return b"".join(
        [shape, *(string_at(each, length) for each in sorted({first, first + size - length}))]
    )


def _array_stamp(array: Any) -> object:
    if array.dtype.hasobject:
        return array.shape
    if array.nbytes <= _WHOLE_ARRAY_BYTES:
        return array.shape, crc32(array.tobytes())
    return array.shape, crc32(array.flat[:: array.size // _SAMPLE | 1].tobytes())


def _local_stamp(local: Any) -> object:
    """What the thread that runs tests keeps there."""
    held = _local.__getattribute__(local, "__dict__")
    labels = ((name, label_of(tuple(v) if type(v) is list else v)) for name, v in held.items())
    return tuple(sorted(labels, key=str))


def _mock_stamp(mock: Any) -> object:
    return len(vars(mock).get("_mock_mock_calls", ()))


def stamp_for(kind: type) -> Callable[[Any], object] | None:
    if issubclass(kind, tensor_class()):
        return _tensor_stamp
    if kind is class_in("numpy", "ndarray"):
        return _array_stamp
    if issubclass(kind, class_in("logging", "Logger")):
        return lambda logger: (logger.level, logger.disabled, logger.propagate)
    if issubclass(kind, _local):
        return _local_stamp
    if issubclass(kind, class_in("unittest.mock", "NonCallableMock")):
        return _mock_stamp
    if kind is count:
        return repr
    if kind is class_in("random", "Random"):
        return lambda source: hash(source.getstate()[1])
    if kind is class_in("numpy.random", "Generator"):
        return lambda source: crc32(str(source.bit_generator.state).encode())
    if kind is ContextVar:
        return lambda variable: label_of(variable.get(None))
    return crc32 if kind is bytearray else None
