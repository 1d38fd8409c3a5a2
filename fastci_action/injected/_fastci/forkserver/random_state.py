"""Gives a clone of this process the random generators that a new process would have by now.

One that has been seeded keeps its state. Any other draws new numbers.
This module must be imported before any of the project's.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

from _fastci.runtime.import_hooks import after_import

_WORDS, _MOST_ROUNDS = 624, 200  # of the Mersenne Twister
_STATE_OF: dict[str, Callable[[Any], tuple[int, ...]]] = {
    "random": lambda module: module.getstate()[1],
    "numpy.random": lambda module: (*module.get_state()[1].tolist(), module.get_state()[2]),
    "torch.random": lambda module: (module.initial_seed(), *module.get_rng_state()[:32].tolist()),
}
_first: dict[str, tuple[int, ...]] = {}


def has_drawn_unseeded() -> bool:
    return any(_STATE_OF[name](sys.modules[name]) != _first[name] for name in _unseeded())


def save() -> Callable[[], None]:
    """Returns what the clone is to call."""
    saved, unseeded = random.getstate(), _unseeded()  # Python seeds it anew in every fork

    def restore() -> None:
        random.setstate(saved)
        for module in (sys.modules[name] for name in unseeded):
            getattr(module, "default_generator", module).seed()
            _note_first(module)

    return restore


def _unseeded() -> list[str]:
    states = ((name, _STATE_OF[name](sys.modules[name])) for name in _first if name in sys.modules)
    return [
        name
        for name, now in states
        if (now[0] == _first[name][0] if name == "torch.random" else _leads_to(_first[name], now))
    ]


def _leads_to(first: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """By draws alone."""
    twister = random.Random(0)
    twister.setstate((3, first, None))
    for _ in range(_MOST_ROUNDS):
        if twister.getstate()[1][:_WORDS] == now[:_WORDS]:
            return True
        twister.getrandbits(32 * _WORDS)
    return False


def _note_first(module: Any) -> None:
    _first[module.__name__] = _STATE_OF[module.__name__](module)


after_import("random", _note_first)
after_import("numpy.random", _note_first)
after_import("torch", lambda torch: _note_first(torch.random))
