"""Joins the footprints of two runs, and leaves both as they were."""

from collections.abc import Container
from dataclasses import fields
from typing import Any

from fastci_action.evidence.footprints import Footprint, Footprints
from fastci_action.evidence.model import Actor

_COUNTS = ("children", "real_gpus")  # any other number is a set of lines, or a truth


def joined(first: Footprints, second: Footprints, without: Container[Actor] = ()) -> Footprints:
    """`without` are actors of the second."""
    both = Footprints()
    both.of.update(first.of)
    for actor, footprint in second.of.items():
        if actor not in without:
            both.of[actor] = _both(first.of[actor], footprint) if actor in first.of else footprint
    for name in vars(both).keys() - {"of"}:
        setattr(both, name, _union(getattr(first, name), getattr(second, name)))
    return both


def _both(first: Footprint, second: Footprint) -> Footprint:
    names = (each.name for each in fields(Footprint))
    return Footprint(
        **{n: _union(getattr(first, n), getattr(second, n), n in _COUNTS) for n in names}
    )


def _union(first: Any, second: Any, is_count: bool = False) -> Any:
    if isinstance(first, dict):
        both = first.copy()
        for key, value in second.items():
            both[key] = _union(first[key], value, is_count) if key in first else value
        return both
    if isinstance(first, str):
        return second or first
    return max(first, second) if is_count else first | second
