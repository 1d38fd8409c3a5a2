"""What a test's training shows beside the base's. The report has these as they are."""

from typing import Literal

from msgspec import Struct

from c4 import Diagnosis

Kind = Literal["numerics", "traffic", "memory", "host-sync"]
Numerics = Literal["identical", "rounding", "changed", "unseeded", "unsteady", "unmatched"]


class Difference(Struct, frozen=True):
    """It may well be meant."""

    kind: Kind
    location: str | None
    step: int | None  # the first at which it shows, from 1
    message: str
    ratio: float | None = None  # of the head's figure to the base's


class Point(Struct, frozen=True):
    """One step of the lowest rank. Each pair is the base's figure and the head's."""

    step: int
    loss: tuple[float | None, float | None]
    gradient_norm: tuple[float | None, float | None]
    gpu_bytes: tuple[float | None, float | None]


class Comparison(Struct, frozen=True):
    new_faults: tuple[Diagnosis, ...] = ()
    known_faults: tuple[Diagnosis, ...] = ()
    changes: tuple[Difference, ...] | None = None  # None if there is no base to compare with
    numerics: Numerics | None = None  # None if no gradient was computed
    curve: tuple[Point, ...] = ()
