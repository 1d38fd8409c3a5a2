"""The values that tell a test from others that run the same lines."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from _fastci.state.parts import SCALARS, label_of
from _fastci.trace.contexts import disguised

_DEPTH = 3
_MOST_ITEMS = 16
_LARGEST = 1 << 62


def inputs_of(parameters: dict[str, Any], function: Any, test: str) -> dict[str, float | str]:
    """Its parameters, and the literals that `function` hands to a helper."""
    constants = function.__code__.co_consts if function else ()
    literals = [each for each in constants if each is not None and each is not function.__doc__]
    named = {**parameters, **{f"#{n}": each for n, each in enumerate(literals)}}
    return {key: found for name in named for key, found in _flat(name, named[name], test, _DEPTH)}


def _flat(name: str, value: Any, test: str, depth: int) -> Iterator[tuple[str, float | str]]:
    kind = type(value)
    if kind in (int, float) and -_LARGEST < value < _LARGEST and math.isfinite(value):
        yield name, value
    elif issubclass(kind, (tuple, list, dict)) and depth and len(value) <= _MOST_ITEMS:
        yield f"{name}#", str(len(value))
        for key, item in value.items() if issubclass(kind, dict) else enumerate(value):
            yield from _flat(f"{name}.{label_of(key)}", item, test, depth - 1)
    else:
        label = hex(value) if kind is int else disguised(value) if kind is str else label_of(value)
        # Nothing tells two objects of one class apart, so each counts as one of a kind.
        is_opaque = kind not in SCALARS and label in (f"<{kind.__name__}>", "<<lambda>>")
        is_code = kind.__name__ == "code"
        yield name, f"{crc32(ascii(test if is_opaque and not is_code else label).encode()):x}"
