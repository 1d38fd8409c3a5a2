"""Gives a fork of a checkpoint the random generators that a new pytest would have by then.

One that was seeded during collection keeps its state. One that was left alone draws new numbers.
"""

from __future__ import annotations

import random
import sys
from typing import Any

from _fastci.runtime.import_hooks import after_import

_STATE_OF: dict[str, Any] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: repr(module.get_state()[1].tolist()),
    "torch.random": lambda module: module.initial_seed(),
}


class RandomState:
    def __init__(self) -> None:
        self._first: dict[str, object] = {}
        self._untouched: list[Any] = []
        for name in _STATE_OF:
            after_import(name, self._note_first)

    def _note_first(self, module: Any) -> None:
        self._first[module.__name__] = _STATE_OF[module.__name__](module)

    def save(self) -> None:
        self._saved = random.getstate()  # Python seeds it anew in every fork
        loaded = ((sys.modules[name], name) for name in self._first if name in sys.modules)
        self._untouched = [m for m, name in loaded if _STATE_OF[name](m) == self._first[name]]

    def restore(self) -> None:
        random.setstate(self._saved)
        for module in self._untouched:
            getattr(module, "default_generator", module).seed()
