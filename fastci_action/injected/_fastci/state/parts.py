"""What an object is called and what it holds, found without running any of its code."""

from __future__ import annotations

import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from ctypes import string_at
from enum import Enum
from functools import _lru_cache_wrapper
from itertools import count, pairwise
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMBERED = "<number>"  # begins a key that is told apart by its place alone
address = object.__hash__  # `id` would call every audit hook
_RECENT_REFERENTS = 200  # of a bounded cache, which has three for each entry
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
SIZED = frozenset({*_CONTAINERS, Counter, OrderedDict, defaultdict})
NAMED = (type, FunctionType, BuiltinFunctionType, ModuleType)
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

    digest: int | None = None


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


def is_mock(kind: type) -> bool:
    return kind.__module__ == "unittest.mock"


def has_parts(kind: type) -> bool:
    if issubclass(kind, (*_CONTAINERS, CellType)) or kind is _lru_cache_wrapper:
        return True
    if issubclass(
        kind, (*NAMED, *SCALARS, Enum, PurePath, BaseException, staticmethod, classmethod)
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
    if issubclass(kind, NAMED):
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
    if kind not in SIZED:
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


def recent_parts(wrapper: Any) -> list[Any]:
    """Without its table of all entries."""
    recent = gc.get_referents(wrapper)[-_RECENT_REFERENTS:]
    table = _table_among(recent, wrapper)
    return [each for each in recent if each is not table]


def _table_among(held: list[Any], wrapper: Any) -> dict[Any, Any]:
    tables = [each for each in held if type(each) is dict and each is not vars(wrapper)]
    return tables[-1] if tables else {}
