"""Runs a test with other sizes, by swapping its module's code and values. No file is written."""

from __future__ import annotations

import gc
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from _fastci.reduce import knobs

Workload = Mapping[str, Sequence[int]]  # each knob's full and reduced value
_Swap = tuple[Callable[[Any], None], Any, Any]  # how to put a value; the full and the reduced one


class KnobPatch:
    def __init__(
        self, namespace: dict[str, Any], workload: Workload, parameters: dict[str, Any]
    ) -> None:
        self._namespace, self._workload = namespace, workload
        self._swaps: list[_Swap] = [
            (size.put, size.value, self._reduced(size.written, size.value))
            for holder in (namespace, parameters)
            for size in knobs.in_objects(holder, namespace)
            if self._reduced(size.written, size.value) != size.value
        ]
        codes = {_place(code): code for code in _codes_in(self._compile())}
        gc.unfreeze()  # or what a shared start has imported would be left out
        for function in gc.get_referrers(namespace):
            if type(function) is FunctionType and function.__globals__ is namespace:
                self._swaps += self._swaps_for(function, codes)

    def apply(self) -> None:
        for put, _, reduced in self._swaps:
            put(reduced)

    def undo(self) -> None:
        for put, full, _ in self._swaps:
            put(full)

    def _reduced(self, name: str, value: Any) -> Any:
        full, small = self._workload.get(knobs.normalised(name), (None, None))
        return small if type(value) is int and value == full else value

    def _compile(self) -> CodeType:
        filename = self._namespace["__file__"]
        tree = knobs.parse(filename)
        for size in list(knobs.in_source(tree, self._namespace)):
            size.put(self._reduced(size.written, size.value))
        if "@pytest_ar" in self._namespace:
            from _pytest.assertion.rewrite import rewrite_asserts

            rewrite_asserts(tree, "".join(linecache.getlines(filename)).encode(), filename)
        return compile(tree, filename, "exec", dont_inherit=True)

    def _swaps_for(self, function: Any, codes: Mapping[object, CodeType]) -> Iterator[_Swap]:
        code = function.__code__
        defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        reduced: dict[str, object] = {
            "__defaults__": tuple(map(self._reduced, names, defaults)) or None,
            "__kwdefaults__": {n: self._reduced(n, each) for n, each in keywords.items()} or None,
        }
        if code.co_filename == self._namespace["__file__"] and code.co_name != "<lambda>":
            reduced["__code__"] = codes.get(_place(code), code)
        for attribute, value in reduced.items():
            yield partial(setattr, function, attribute), getattr(function, attribute), value


def _place(code: CodeType) -> object:
    return code.co_name, code.co_firstlineno, code.co_freevars


def _codes_in(parent: CodeType) -> Iterator[CodeType]:
    for code in parent.co_consts:
        if isinstance(code, CodeType):
            yield code
            yield from _codes_in(code)
