"""Looks at objects without running any of their code, and without keeping them alive.

A `signature` tells at the speed of C whether anything below some objects has changed. Only then is
a `snapshot` taken, which tells what.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from functools import _lru_cache_wrapper
from itertools import compress
from pathlib import PurePath
from re import Pattern
from typing import Any

from _fastci.state.parts import (
    NAMED,
    SCALARS,
    SIZED,
    Node,
    address,
    addresses_of,
    has_parts,
    label_of,
    parts_of,
    recent_parts,
)
from _fastci.state.stamps import stamp_for

DEPTH = 32
# Below this, an object shows under one name only: comparing every path to it could take for ever.
_SHARED_DEPTH = 5
_MANY_ITEMS = 64  # then it pays to look for a container of scalars alone
_UNCHANGING = (*NAMED, Enum, PurePath, Pattern)
_MOST_TO_VOUCH_FOR = DEPTH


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
        if stamp := stamp_for(kind):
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
                elif kind in SIZED and not each:
                    marks.append(0)
                elif (place := address(each)) not in seen:
                    seen.add(place)
                    if kind in SIZED and len(each) > _MANY_ITEMS and (flat := _flat(each)):
                        marks.append(flat)
                    elif kind is _lru_cache_wrapper and each.cache_info().maxsize:
                        holders.append(recent_parts(each))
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
