"""Tells that tables are as they were without touching what they hold, which a fork must copy.

Until 3.14, Python numbers every change to a dict (PEP 509).
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from ctypes import c_char
from typing import Any

_Word = c_char * 8
_VERSION, _VALUES = 24, 40  # their offsets in a dict
_NUMBERED = (dict, defaultdict, Counter)  # an OrderedDict may be reordered unnumbered


def _are_numbered() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return False
    table = {0: 0}
    length, version = (_Word.from_address(id(table) + at) for at in (_VERSION - 8, _VERSION))
    before, table[0] = version.raw, 1
    return int.from_bytes(length.raw, sys.byteorder) == 1 and version.raw != before


_ARE_NUMBERED = _are_numbered()


def is_numbered(table: object) -> bool:
    """An object's own `__dict__`, whose values lie apart, may be written past it."""
    if not _ARE_NUMBERED or type(table) not in _NUMBERED:
        return False
    return not any(_Word.from_address(id(table) + _VALUES).raw)


class Versions:
    def __init__(self, tables: Iterable[Any] = ()) -> None:
        self._tables, self._words = list[Any](), list[Any]()
        self._seen: bytes | None = None
        self._is_blind = False
        for table in tables:
            self.add(table)

    def add(self, table: Any) -> None:
        self._is_blind |= not is_numbered(table)
        self._tables.append(table)  # so that its memory stays
        self._words.append(_Word.from_address(id(table) + _VERSION))

    def may_have_changed(self) -> bool:
        """Since this was last asked."""
        before, self._seen = self._seen, None if self._is_blind else b"".join(self._words)
        return before is None or before != self._seen
