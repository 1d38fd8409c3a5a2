"""Gives the generators that a rank makes by `default_rng()` the seeds that the base had."""

from __future__ import annotations

import os
import sys
from collections import Counter
from hashlib import shake_128
from typing import Any

# For these it seeds its global generator, which a fork server has done before the rank began.
_NOT_THE_RANKS = ("_fastci", "_frozen_importlib", "importlib", "numpy")
_seeds: dict[int, str] = {}  # by process, since its forks must not draw the same
_asked: Counter[str] = Counter()


def derive_from(seed: str) -> None:
    _seeds[os.getpid()] = seed


def adapt(bit_generator: Any) -> None:
    draw = bit_generator.randbits

    def randbits(count: int) -> Any:
        module = str(sys._getframe(1).f_globals.get("__name__"))
        if not _seeds or os.getpid() not in _seeds or module.startswith(_NOT_THE_RANKS):
            return draw(count)
        _asked[module] += 1
        text = f"{_seeds[os.getpid()]} {module} {_asked[module]}"
        return int.from_bytes(shake_128(text.encode()).digest(count // 8), "big")

    bit_generator.randbits = randbits
