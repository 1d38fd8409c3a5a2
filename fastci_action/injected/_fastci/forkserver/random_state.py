"""Gives a clone of this process the random generators that a new process would have by now.

One that has been seeded keeps its state. One that was left alone draws new numbers.
This module must be imported before any of the project's.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

from _fastci.runtime.import_hooks import after_import

_STATE_OF: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: repr(module.get_state()),
    "torch.random": lambda module: module.initial_seed(),
}
_first: dict[str, object] = {}


def save() -> Callable[[], None]:
    """Returns what the clone is to call."""
    saved = random.getstate()  # Python seeds it anew in every fork
    loaded = ((sys.modules[name], name) for name in _first if name in sys.modules)
    untouched = [module for module, name in loaded if _STATE_OF[name](module) == _first[name]]

    def restore() -> None:
        random.setstate(saved)
        for module in untouched:
            getattr(module, "default_generator", module).seed()
            _note_first(module)

    return restore


def _note_first(module: Any) -> None:
    _first[module.__name__] = _STATE_OF[module.__name__](module)


for _name in _STATE_OF:
    after_import(_name, _note_first)
