"""Corrects simulated times by measurements of one system."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from cluster_model.fabric._latency import Timing


class Calibration(NamedTuple):
    """Factors for the simulated latency, the simulated transfer, and their geometric mean.

    The last is the time to fill a pipeline whose chunks have the best size. The defaults change
    nothing.
    """

    latency: float = 1
    transfer: float = 1
    fill: float = 0

    def seconds(self, timing: Timing) -> float:
        return sum(factor * term for factor, term in zip(self, _terms(timing), strict=True))

    @classmethod
    def fit(cls, samples: Iterable[tuple[Timing, float]]) -> "Calibration":
        """Minimise the error in log time over pairs of a simulated timing and measured seconds."""
        import numpy as np
        from numpy.typing import NDArray
        from scipy.optimize import least_squares

        rows = [(*_terms(timing), measured) for timing, measured in samples]
        if len(rows) < len(cls._fields):
            raise ValueError(f"a fit takes 3 measurements or more, not {len(rows)}")
        if not all(0 < row[-1] < math.inf and sum(row[:-1]) > 0 for row in rows):
            raise ValueError("simulated and measured times must be positive")
        terms, measured = np.array(rows)[:, :-1], np.array(rows)[:, -1]

        def misfit(factors: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.asarray(np.log(terms @ factors / measured))

        found = least_squares(misfit, np.ones(3), bounds=(0, np.inf))
        return cls(*found.x.tolist())


def _terms(timing: Timing) -> tuple[float, float, float]:
    return timing.latency, timing.transfer, math.sqrt(timing.latency * timing.transfer)
