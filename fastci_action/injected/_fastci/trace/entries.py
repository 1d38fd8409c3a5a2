"""Tells whether a function was entered while nothing was traced.

Python 3.11 counts a function's calls and loops up to 0, and then specialises it. While the count
is held far below, that is put off, and the count shows any entry at no cost.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_short
from types import CodeType

from _fastci.trace.recorder import current as recorder
from _fastci.trace.tracing import body_of

_CO_WARMUP = 52  # its offset in a code object
_HELD, _NEW = -32_768, -8


def _count_of(code: CodeType) -> c_short:
    return c_short.from_address(id(code) + _CO_WARMUP)


def _can_count() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info[:2] != (3, 11):
        return False
    code = compile("0", "<probe>", "eval")
    before = _count_of(code).value
    eval(code)
    return (before, _count_of(code).value) == (_NEW, _NEW + 1)


class Entries:
    def __init__(self) -> None:
        self._can_count = _can_count()
        self._functions: list[tuple[str, CodeType, set[int]]] = []  # each with its lines
        self._held: list[CodeType] = []

    def watch(self, lines: Mapping[str, Collection[int]]) -> bool:
        """The functions that hold these, from now on. False if one is specialised already."""
        held = list(self._holding(lines)) if self._can_count else []
        for code in self._held:
            if _count_of(code).value:
                _count_of(code).value = _NEW
        self._held = [code for code in held if _count_of(code).value]
        for code in self._held:
            _count_of(code).value = _HELD
        return self._can_count and len(self._held) == len(held)

    @property
    def were_any(self) -> bool:
        return any(_count_of(code).value != _HELD for code in self._held)

    def _holding(self, lines: Mapping[str, Collection[int]]) -> Iterator[CodeType]:
        while recorder.changed_code:
            path, module = recorder.changed_code.pop()
            self._functions += (
                (path, e, body_of(e) or {e.co_firstlineno}) for e in _within(module)
            )
        return (
            code for path, code, own in self._functions if own.intersection(lines.get(path, ()))
        )


def _within(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if type(each) is CodeType:
            yield each
            yield from _within(each)
