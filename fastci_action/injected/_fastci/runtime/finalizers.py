"""Whether the end of this process would run any of the project's code."""

from __future__ import annotations

import gc
from types import FunctionType

from _fastci.runtime.paths import ProjectPaths


def has_finalizers(paths: ProjectPaths) -> bool:
    """An object is alive, and not frozen, whose `__del__` is the project's."""

    def defines_one(kind: type) -> bool:
        found = vars(kind).get("__del__")
        file = found.__globals__.get("__file__") if type(found) is FunctionType else None
        return bool(file and paths.relative(file))

    # Not by a walk over all classes, for which a fork would copy most of its pages.
    kinds = list(map(type, gc.get_objects()))
    distinct = dict(zip(map(object.__hash__, kinds), kinds, strict=True))  # some cannot be hashed
    return any(defines_one(base) for kind in distinct.values() for base in kind.__mro__)
