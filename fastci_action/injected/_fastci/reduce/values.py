"""Hashes the values with which the project's functions end, while a test runs at reduced size.

A pull request's smaller run stands only if they are the base's.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from zlib import crc32

from _fastci.state.parts import class_in, has_parts, parts_of
from _fastci.state.stamps import ends_of, is_on_real_gpu, tensor_class
from _fastci.trace.recorder import Recorder, Unit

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
        try:
            self._note(unit, frame, result, count)
        except Exception:  # it must not fail the test, and no value equals this one
            noise = int.from_bytes(os.urandom(4), "big")
            self._recorder.note("value", f"{unit.path} {code.co_name} return", noise)

    def _note(self, unit: Unit, frame: FrameType, result: object, count: int) -> None:
        code, hashes = frame.f_code, dict[int, int]()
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
        if kind is class_in("numpy", "ndarray") or issubclass(kind, class_in("numpy", "generic")):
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
            parts = (each for each in (tensor, grad) if each is not None)
            on_host = (each.detach().cpu() if is_on_real_gpu(each) else each for each in parts)
            return crc32(b"".join(ends_of(each, _MOST_BYTES) for each in on_host))
        except (RuntimeError, TypeError):  # it is sparse, or only wraps others
            return 0


@contextmanager
def seeded() -> Iterator[None]:
    """So that a test with no seed of its own draws the base's numbers. Later tests are spared."""
    sources: list[tuple[Any, Any, Any]] = [(random.getstate, random.setstate, random.seed)]
    if class_in("numpy", "ndarray"):
        numpy: Any = sys.modules["numpy"]
        sources.append((numpy.random.get_state, numpy.random.set_state, numpy.random.seed))
    if tensor_class():
        torch: Any = sys.modules["torch"]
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
