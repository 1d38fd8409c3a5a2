"""Looks at objects without running any of their code, and without keeping them alive.

A `signature` tells at the speed of C whether anything below some objects has changed. Only then is
a `snapshot` taken, which tells what.
"""

from __future__ import annotations

import gc
import sys
from _thread import _local
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from ctypes import string_at
from enum import Enum
from functools import _lru_cache_wrapper
from itertools import compress, count, pairwise
from pathlib import PurePath
from re import Pattern
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple
from zlib import crc32

DEPTH = 32
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMBERED = "<number>"  # begins a key that is told apart by its place alone
address = object.__hash__  # `id` would call every audit hook

# Below this, an object shows under one name only: comparing every path to it could take for ever.
_SHARED_DEPTH = 5
_MANY_ITEMS = 64  # then it pays to look for a container of scalars alone
_RECENT_REFERENTS = 200  # of a bounded cache, which has three for each entry
_WHOLE_ARRAY_BYTES = 1 << 22
_SAMPLE = 1 << 12  # of the numbers in a larger array, and of the bytes at each end of a tensor
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_SIZED = frozenset({*_CONTAINERS, Counter, OrderedDict, defaultdict})
_NAMED = (type, FunctionType, BuiltinFunctionType, ModuleType)
_UNCHANGING = (*_NAMED, Enum, PurePath, Pattern)
_MOST_TO_VOUCH_FOR = DEPTH
# Their objects keep books of their own, which change with every use.
_OPAQUE = (
    *(
        "_frozen_importlib",
        "_frozen_importlib_external",
        "_pytest",
        "asyncio",
        "concurrent",
        "dataclasses",
        "importlib",
        "io",
    ),
    *("logging", "multiprocessing", "os", "pluggy", "queue", "random", "threading", "torch._"),
    *("torch.cuda", "torch.distributed", "torch.library", "triton", "typing", "typing_extensions"),
    *("unittest", "weakref", "_fastci", "_fastci_devices", "_weakrefset"),
)


class Node(dict[Any, Any]):
    """What an object holds, by key, position or attribute."""


class Items(Node):
    """Of a sequence."""


class Attributes(Node):
    """Of an object that is no container."""


class Unnamed(int):
    """The address of a cache's key, if its label would be that of other keys too."""

    def __repr__(self) -> str:
        return "<object>"


def addresses_of(objects: Iterable[object]) -> bytes:
    """Straight from a tuple's memory, which is eight times as quick as asking for each."""
    held = tuple(objects)
    return string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)


def class_in(module: str, name: str) -> Any:
    """For `issubclass`. The module may be absent, or a mock."""
    found = sys.modules.get(module)
    kind = vars(found).get(name) if type(found) is ModuleType else None
    return kind if isinstance(kind, type) else ()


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


def _stamp_for(kind: type) -> Callable[[Any], object] | None:
    """For objects whose state is not in the objects that they refer to."""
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


def is_mock(kind: type) -> bool:
    return kind.__module__ == "unittest.mock"


def has_parts(kind: type) -> bool:
    if issubclass(kind, (*_CONTAINERS, CellType)) or kind is _lru_cache_wrapper:
        return True
    if issubclass(
        kind, (*_NAMED, *SCALARS, Enum, PurePath, BaseException, staticmethod, classmethod)
    ):
        return False
    module = f"{kind.__module__}."
    if module.startswith(tuple(each if each[-1] == "_" else f"{each}." for each in _OPAQUE)):
        return False
    return bool(kind.__dictoffset__ or getattr(kind, "__slots__", ()))


def label_of(value: Any) -> object:
    """The same in every run, for an object that is not looked into."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is FunctionType:  # the commonest by far
        return f"<{value.__qualname__}>"
    if issubclass(kind, ModuleType):
        return f"<module {ModuleType.__getattribute__(value, '__dict__').get('__name__')}>"
    if issubclass(kind, _NAMED):
        return f"<{value.__qualname__}>"
    if issubclass(kind, Enum):
        return f"<{kind.__name__} {value._name_}>"
    if kind is tuple or kind.__name__ == "_HashedSeq":  # the latter is a cache's key
        return tuple(map(label_of, value))
    if kind is class_in("_pytest._py.path", "LocalPath"):
        return value.strpath
    is_named = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    return str(value) if is_named or issubclass(kind, PurePath) else f"<{kind.__name__}>"


def parts_of(value: Any) -> Node:
    """Of an object whose type `has_parts`."""
    kind = type(value)
    if kind is _lru_cache_wrapper:
        return _cached_by(value)
    if kind is CellType:
        return Node(enumerate(gc.get_referents(value)))
    base: Any = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
    if base in (list, tuple, deque):
        return Items(enumerate(list(base.__iter__(value))))
    parts = Node() if base else Attributes()
    if kind is dict and SCALARS.issuperset(map(type, copy := value.copy())):
        parts.update(copy)
    elif base is dict:
        parts.update(_labelled(list(dict.items(value))))
    elif base:
        parts.update(_labelled((each, True) for each in list(base.__iter__(value))))
    if kind not in _SIZED:
        parts.update(_attributes_of(value))
    return parts


def _labelled(entries: Iterable[tuple[Any, Any]]) -> Iterator[tuple[object, Any]]:
    """Keys that their labels do not tell apart are numbered."""
    numbers = count()
    for key, value in entries:
        label = label_of(key)
        yield label if _is_named(key) else (NUMBERED, next(numbers), label), value


def _attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    for owner in type(value).__mro__:
        for name, member in list(vars(owner).items()) if "__slots__" in vars(owner) else ():
            if type(member) is MemberDescriptorType:
                try:
                    yield name, member.__get__(value)
                except AttributeError:  # it is not set
                    continue
    try:
        yield from list(dict.items(object.__getattribute__(value, "__dict__")))
    except (AttributeError, TypeError):
        return


def _cached_by(wrapper: Any) -> Node:
    """A bounded cache hides its results, but shows each to the collector after its key.

    It does so in the order of their use. Comparing thousands would take longer than a test.
    """
    held = gc.get_referents(wrapper)
    table = _table_among(held, wrapper).copy()
    entries: Iterable[tuple[Any, Any]] = table.items()
    if wrapper.cache_info().maxsize is not None:
        keys, recent = set(map(address, table)), list(pairwise(held[-_RECENT_REFERENTS:]))
        entries = [each for each in reversed(recent) if address(each[0]) in keys]
    elif SCALARS.issuperset(map(type, table)):
        return Node(table)
    return Node((label_of(k) if _is_named(k) else Unnamed(address(k)), v) for k, v in entries)


def _is_named(key: Any) -> bool:
    kind = type(key)
    if kind is tuple or kind.__name__ == "_HashedSeq":
        return all(map(_is_named, key))
    # A bare object parts the keywords from the other arguments.
    return kind in SCALARS or kind is object or label_of(key) != f"<{kind.__name__}>"


def _recent_parts(wrapper: Any) -> list[Any]:
    """Without its table of all entries."""
    recent = gc.get_referents(wrapper)[-_RECENT_REFERENTS:]
    table = _table_among(recent, wrapper)
    return [each for each in recent if each is not table]


def _table_among(held: list[Any], wrapper: Any) -> dict[Any, Any]:
    tables = [each for each in held if type(each) is dict and each is not vars(wrapper)]
    return tables[-1] if tables else {}


def _flat(container: Any) -> tuple[object, ...]:
    """All that it holds, if that is scalars alone."""
    is_table = isinstance(container, dict)  # an OrderedDict's own methods would hash its keys
    held = (*dict.keys(container), *dict.values(container)) if is_table else (*container,)
    return held if SCALARS.issuperset(map(type, held)) else ()


class _IsTelling(dict[type, bool]):
    """Whether there is more to an object of a type than its address. It fills `stamps` too."""

    def __init__(self, stamps: dict[type, Callable[[Any], object]]) -> None:
        super().__init__(dict.fromkeys(SCALARS, True) | {type(None): False, bool: False})
        self._stamps = stamps

    def __missing__(self, kind: type) -> bool:
        if stamp := _stamp_for(kind):
            self._stamps[kind] = stamp
        self[kind] = bool(stamp) or has_parts(kind)
        return self[kind]


class Observer:
    def __init__(self) -> None:
        self._stamps: dict[type, Callable[[Any], object]] = {}
        self._is_telling = _IsTelling(self._stamps)

    def is_telling(self, value: Any) -> bool:
        return self._is_telling[type(value)]

    def can_change(self, value: Any) -> bool:
        if type(value) is tuple:
            return any(map(self.can_change, value))
        return type(value) not in SCALARS and self._is_telling[type(value)]

    def sees_all_of(self, value: Any) -> bool:
        """Whether a snapshot would show any change within it."""
        seen, waiting = {address(value)}, [value]
        for each in waiting:
            kind = type(each)
            if kind in SCALARS or issubclass(kind, _UNCHANGING) or kind.__module__ == "typing":
                continue
            if not self._is_telling[kind] or len(waiting) > _MOST_TO_VOUCH_FOR:
                return False
            if kind is ContextVar and type(each.get(None)) in SCALARS:
                continue
            if kind in self._stamps:  # which show only a part
                return False
            for part in parts_of(each).values():
                if address(part) not in seen and type(part) not in SCALARS:
                    seen.add(address(part))
                    waiting.append(part)
        return True

    def signature(self, values: list[Any], depth: int = 2 * DEPTH - 1) -> int:
        """An instance and its `__dict__` are two levels here, and one in a snapshot."""
        marks: list[object] = []
        holders: list[Any] = [values]
        seen = {address(vars(sys.modules["builtins"]))}
        while holders and depth:
            level, depth = gc.get_referents(*holders), depth - 1
            marks.append(addresses_of(level))
            level = list(compress(level, map(self._is_telling.__getitem__, map(type, level))))
            holders = []
            for each in level:
                kind = type(each)
                if kind in SCALARS:  # its address may have been another's
                    marks.append(each)
                elif kind in self._stamps:
                    marks.append(self._stamps[kind](each))
                elif kind in _SIZED and not each:
                    marks.append(0)
                elif (place := address(each)) not in seen:
                    seen.add(place)
                    if kind in _SIZED and len(each) > _MANY_ITEMS and (flat := _flat(each)):
                        marks.append(flat)
                    elif kind is _lru_cache_wrapper and each.cache_info().maxsize:
                        holders.append(_recent_parts(each))
                    else:
                        holders.append(each)
        return hash(tuple(marks))

    def snapshot(self, parts: Node, seen: dict[int, Node], depth: int = DEPTH) -> Node:
        """Puts a label, a stamp or a snapshot in the place of each part."""
        for key, value in parts.items():
            kind = type(value)
            if kind in SCALARS:
                continue
            if not self._is_telling[kind] or not (depth or kind in self._stamps):
                parts[key] = label_of(value)
            elif kind in self._stamps:
                parts[key] = self._stamps[kind](value)
            elif address(value) in seen:
                is_shared = depth > DEPTH - _SHARED_DEPTH
                parts[key] = seen[address(value)] if is_shared else label_of(value)
            else:
                seen[address(value)] = Node()  # what a cycle finds
                inner = self.snapshot(parts_of(value), seen, depth - 1)
                parts[key] = seen[address(value)] = inner
        return parts
