"""The context of a call: who made it, and with what kinds of argument."""

from __future__ import annotations

import sys
from zlib import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

_VARARGS, _VARKEYWORDS = 0x4, 0x8  # code flags; importing `inspect` would slow every child

# By frame. Python 3.11 writes one back as the trace function returns, so it is cleared after that.
snapshots: dict[int, dict[str, object]] = {}


def context_of(
    frame: FrameType, caller: tuple[str, int], look: Callable[[dict[str, Any]], None] | None
) -> int:
    """`look` is shown the arguments."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & _VARARGS) + bool(code.co_flags & _VARKEYWORDS)
    values = frame.f_locals if count else {}
    kinds = [_kind(values.get(name), nested=True) for name in code.co_varnames[:count]]
    kinds.append(_relations(code, values, count))
    if look:
        look(values)
    # It is a snapshot, which would keep the arguments alive.
    if count and sys.version_info[:2] == (3, 12):
        values.clear()
    elif count and sys.version_info[:2] == (3, 11):
        snapshots[id(frame)] = values
    return crc32(ascii((caller, kinds)).encode())


def _relations(code: CodeType, values: dict[str, Any], count: int) -> object:
    """Which of its integers and lengths divide which: 13 is not as 12 is, if there is a 4."""
    amounts: list[int] = []
    for name in code.co_varnames[:count]:
        value = values.get(name)
        if type(value) is int and "seed" not in name:
            amounts.append(value)
        elif type(value) in (list, tuple):
            amounts.append(len(value))  # type: ignore[arg-type]
    divisors = [*amounts, *(each for each in code.co_consts if type(each) is int)]
    return [
        (min(max(amount, -1), 2), [amount % each == 0 for each in divisors if each > 1])
        for amount in amounts
    ]


def disguised(text: str) -> object:
    """Forks can read the store, so of all but a literal it gets too little to confirm a guess."""
    is_literal = sys.intern(text[:1] + text[1:]) is text
    return text if is_literal else crc32(ascii(text).encode()) & 0xFF


def _kind(value: Any, nested: bool = False) -> object:
    """Looks only at types, or at values of built-in types, so none of the project's code runs."""
    kind = type(value)
    if kind is bool:
        return value
    if kind is str and len(value) < 32:  # a mode
        return disguised(value)
    if nested and kind is tuple:
        return [_kind(item) for item in value[:8]]
    if nested and kind is dict:
        return (
            [(_kind(key), _kind(item)) for key, item in value.copy().items()]
            if len(value) <= 8
            else "dict"
        )
    torch: Any = sys.modules.get("torch")
    if kind.__name__ in ("Tensor", "Parameter") and kind.__module__.partition(".")[0] == "torch":
        with torch._C.DisableTorchFunction():
            return str(value.dtype), value.ndim, value.is_cuda
    if kind.__name__ in ("dtype", "device") and kind.__module__ == "torch":
        return str(value)
    return kind.__name__
