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

    kinds: list[type] = [object]
    for kind in kinds:
        below: list[type] = type.__subclasses__(kind)
        kinds += (each for each in below if each.__base__ is kind)
    own = [kind for kind in kinds if any(map(defines_one, kind.__mro__))]
    return bool(own) and any(type(each) is kind for each in gc.get_referrers(*own) for kind in own)
