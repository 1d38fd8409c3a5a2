"""Hashes the values with which the project's functions end, while a test runs at reduced size.

A pull request's smaller run stands only if they are the base's.
"""

from __future__ import annotations

import ctypes
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from zlib import crc32

from _fastci.recorder import Recorder, Unit
from _fastci.snapshots import has_parts, parts_of, tensor_class

_SUSPENDS = 0x20 | 0x80 | 0x200  # code flags: a generator or a coroutine
_DEPTH = 10  # a parameter of a nested module is two steps from each module above it
_MOST_OBJECTS = 5000  # below one variable
_MOST_BYTES = 1 << 18  # from each end of a tensor


class Values:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._returns: dict[Unit, int] = {}
        self._kinds: dict[type, bool] = {}

    def on_return(self, unit: Unit, frame: FrameType, result: object) -> None:
        """Of the 1st, 2nd, 4th, 8th... call. The callers see what the others added up to."""
        count = self._returns[unit] = self._returns.get(unit, 0) + 1
        if count & (count - 1) or self._recorder.imports:
            return
        code = frame.f_code
        # A comprehension has a frame only before 3.12, and its function sees what it makes.
        if code.co_flags & _SUSPENDS or (code.co_name[0] == "<" and unit.first):
            return
        hashes: dict[int, int] = {}
        for name, value in {**frame.f_locals, "return": result}.items():
            if name.isidentifier() and (found := self._hash(value, hashes, [_MOST_OBJECTS])):
                is_plain = type(value) in (int, float) and name != "return"
                subject = f"{unit.path} {code.co_name} {'#' * is_plain}{name}"
                self._recorder.note("value", subject, crc32(b"%d" % count, found))

    def _hash(self, value: Any, hashes: dict[int, int], left: list[int], depth: int = 0) -> int:
        """Of the numbers in it, and 0 if there is none."""
        kind = type(value)
        if kind in (bool, int, float, complex):
            return crc32((hex(value) if kind is int else repr(value)).encode())
        numpy: Any = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
            return 0 if value.dtype.hasobject else crc32(value.tobytes())
        if kind not in self._kinds:
            self._kinds[kind] = issubclass(kind, tensor_class()) or has_parts(kind)
        place, left[0] = object.__hash__(value), left[0] - 1
        if not self._kinds[kind] or depth > _DEPTH or left[0] < 0 or place in hashes:
            return hashes.get(place, 0)
        hashes[place] = 0  # what a cycle finds
        found = _of_tensor(value) if issubclass(kind, tensor_class()) else 0
        for part in parts_of(value).values():
            if inner := self._hash(part, hashes, left, depth + 1):
                found = crc32(b"%d" % inner, found)
        hashes[place] = found
        return found


def _of_tensor(tensor: Any) -> int:
    torch: Any = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            grad = tensor.grad if tensor.is_leaf else None
            return crc32(b"".join(_ends_of(each) for each in (tensor, grad) if each is not None))
        except (RuntimeError, TypeError):  # it is sparse, or only wraps others
            return 0


def _ends_of(tensor: Any) -> bytes:
    """Straight from memory: the simulator would take a kernel of ours for one of the test's."""
    if tensor.is_cuda and "_fastci_devices" not in sys.modules:
        tensor = tensor.detach().cpu()
    storage, shape = tensor.untyped_storage(), str(tuple(tensor.shape)).encode()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = (n * tensor.element_size() for n in (tensor.storage_offset(), last + 1))
    is_on_host = storage.device.type in ("cpu", "cuda") and storage.data_ptr()
    if not is_on_host or not tensor.numel() or start + size > storage.nbytes():  # FSDP frees them
        return shape
    first, length = storage.data_ptr() + start, min(size, _MOST_BYTES)
    ends = {first, first + size - length}
    return b"".join([shape, *(ctypes.string_at(each, length) for each in sorted(ends))])


@contextmanager
def seeded() -> Iterator[None]:
    """So that a test with no seed of its own draws the base's numbers. Later tests are spared."""
    sources: list[tuple[Any, Any, Any]] = [(random.getstate, random.setstate, random.seed)]
    if numpy := sys.modules.get("numpy"):
        sources.append((numpy.random.get_state, numpy.random.set_state, numpy.random.seed))
    if torch := sys.modules.get("torch"):
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators = (torch.default_generator, *gpus)
        sources += ((each.get_state, each.set_state, each.manual_seed) for each in generators)
    states = [get() for get, _, _ in sources]
    for _, _, seed in sources:
        seed(int(os.environ.get("RANK", "0")))  # ranks must not agree by luck
    try:
        yield
    finally:
        for (_, restore, _), state in zip(sources, states, strict=True):
            restore(state)
