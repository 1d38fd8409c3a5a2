"""Recipes for FP8. Here each scales a whole tensor by its own largest value."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    E4M3 = _Limits(448, 448)
    E5M2 = _Limits(57344, 57344)
    HYBRID = _Limits(448, 57344)


class Recipe:
    fp8_dpa = fp8_mha = False

    def __init__(self, fp8_format: Format = Format.HYBRID, **options: object) -> None:
        if fp8_format == Format.E5M2:
            raise AssertionError("Pure E5M2 training is not supported.")
        self.fp8_format = fp8_format
        vars(self).update(options)

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)


class DelayedScaling(Recipe):
    amax_history_len, amax_compute_algo, reduce_amax = 1024, "max", True

    def __init__(
        self, margin: int = 0, fp8_format: Format = Format.HYBRID, **options: object
    ) -> None:
        super().__init__(fp8_format, margin=margin, **options)


class Float8CurrentScaling(Recipe):
    pass


class Float8BlockScaling(Recipe):
    def __init__(self, fp8_format: Format = Format.E4M3, **options: object) -> None:
        super().__init__(fp8_format, **options)


class MXFP8BlockScaling(Recipe):
    def __init__(self, fp8_format: Format = Format.E4M3, **options: object) -> None:
        super().__init__(fp8_format, **options)
