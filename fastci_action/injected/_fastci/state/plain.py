"""Most of what modules hold is plain data, which may be kept alive and so is quick to compare."""

from __future__ import annotations

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from _fastci.state.snapshots import DEPTH, SCALARS, Observer, address, addresses_of

_CHANGING = frozenset({dict, list, set, Counter, OrderedDict, defaultdict, CellType})
_LASTING = (type, BuiltinFunctionType, ModuleType, Enum)


class PlainPart:
    """Of some namespaces: their own slots, and the values that lead to nothing but plain data."""

    def __init__(
        self,
        namespaces: list[dict[Any, Any]],
        values: Iterable[Any],
        observer: Observer,
        is_more_than_text: Callable[[str], bool],
    ) -> None:
        self.values: list[Any] = []
        self._holders: list[Any] = list(namespaces)
        self._tables: list[Any] = []
        self._kept: list[Any] = []  # so that no other object gets one of their addresses
        self._is_more_than_text = is_more_than_text
        others = set()
        for value in {address(each): each for each in values}.values():
            if type(value) in SCALARS:
                self._kept.append(value)
            elif observer.is_telling(value) and not self._take(value):
                others.add(address(value))
        slots = map(address, gc.get_referents(*namespaces))
        self._places = [place for place, each in enumerate(slots) if each in others]
        self._addresses = self._addresses_of(gc.get_referents(*self._holders))

    def others(self) -> list[Any] | None:
        """The remaining values, or None if the plain part has changed."""
        parts = gc.get_referents(*self._holders)
        is_same = self._addresses_of(parts) == self._addresses
        return list(map(parts.__getitem__, self._places)) if is_same else None

    def _addresses_of(self, parts: list[Any]) -> tuple[bytes, bytes]:
        """The collector is not shown a table's keys if they are all strings."""
        return addresses_of(parts), addresses_of(chain(*self._tables))

    def _take(self, value: Any) -> bool:
        holders, kept, seen, level = list[Any](), list[Any](), set[int](), [value]
        for _ in range(DEPTH):
            containers = []
            for each in level:
                kind = type(each)
                if kind in SCALARS:
                    if kind is str and self._is_more_than_text(each):
                        return False
                elif kind in _CHANGING or _is_fixed(kind):
                    if address(each) not in seen:
                        seen.add(address(each))
                        containers.append(each)
                elif not (issubclass(kind, _LASTING) or _is_bare_function(each)):
                    return False
            kept += level
            if not containers:
                self.values.append(value)
                self._holders += holders
                self._tables += (each for each in holders if type(each) is dict)
                self._kept += (*kept, *chain(*(each for each in holders if type(each) is dict)))
                return True
            holders += (each for each in containers if type(each) in _CHANGING)
            level = gc.get_referents(*containers)
        return False


def _is_fixed(kind: type) -> bool:
    return kind is frozenset or (issubclass(kind, tuple) and not kind.__dictoffset__)


def _is_bare_function(value: Any) -> bool:
    return type(value) is FunctionType and not (value.__closure__ or value.__defaults__)
