"""Most of what modules hold is plain data, which may be kept alive and so is quick to compare."""

from __future__ import annotations

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain, filterfalse
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from _fastci.state.parts import SCALARS, address, addresses_of
from _fastci.state.snapshots import DEPTH, Observer
from _fastci.state.versions import Versions, is_numbered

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
        self._kept: list[Any] = []  # so that no other object gets one of their addresses
        self._is_more_than_text = is_more_than_text
        others = set()
        for value in {address(each): each for each in values}.values():
            if type(value) in SCALARS:
                self._kept.append(value)
            elif observer.is_telling(value) and not self._take(value):
                others.add(address(value))
        slots = [(each, *item) for each in namespaces for item in list(each.items())]
        self._owners = [each for each, _, value in slots if address(value) in others]
        self._names = [name for _, name, value in slots if address(value) in others]
        self._numbered = list(filter(is_numbered, self._holders))
        self._holders = list(filterfalse(is_numbered, self._holders))
        self._versions = Versions(self._numbered)
        self._versions.may_have_changed()
        self._in_numbered, self._in_others = map(_addresses_in, (self._numbered, self._holders))

    def others(self) -> list[Any] | None:
        """The remaining values, or None if the plain part has changed."""
        is_doubted = self._versions.may_have_changed()
        if is_doubted and _addresses_in(self._numbered) != self._in_numbered:
            return None
        if self._holders and _addresses_in(self._holders) != self._in_others:
            return None
        return list(map(dict.get, self._owners, self._names))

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
                self._kept += (*kept, *chain(*(each for each in holders if type(each) is dict)))
                return True
            holders += (each for each in containers if type(each) in _CHANGING)
            level = gc.get_referents(*containers)
        return False


def _addresses_in(holders: list[Any]) -> tuple[bytes, bytes]:
    """The collector is not shown a table's keys if they are all strings."""
    tables = (each for each in holders if type(each) is dict)
    return addresses_of(gc.get_referents(*holders)), addresses_of(chain(*tables))


def _is_fixed(kind: type) -> bool:
    return kind is frozenset or (issubclass(kind, tuple) and not kind.__dictoffset__)


def _is_bare_function(value: Any) -> bool:
    return type(value) is FunctionType and not (value.__closure__ or value.__defaults__)
