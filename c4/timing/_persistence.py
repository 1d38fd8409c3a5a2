"""Tells a lasting slowdown from noise, in series of the logarithm of time over expected time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_SAMPLES = 3
_LEAST_EXCESS = math.log(1.1)
_FIRST_WINDOW = 4
_STANDARD_ERRORS = 7  # generous, as a job has thousands of series and a median is a noisy mean


class Excess(NamedTuple):
    log: float
    window: int  # how many of the latest samples show it


def lasting(series: Sequence[NDArray[np.float64]]) -> dict[int, Excess]:
    """The series, by index, that are slow up to their end, each with its longest slow window.

    A window's median must stand clear of both 1.1 times and the noise, which is pooled over all
    series. Four fifths of its samples must come near that, which leaves out pauses and bursts.
    """
    by_length: dict[int, list[int]] = {}
    for index, each in enumerate(series):
        if len(each) >= FEWEST_SAMPLES:
            by_length.setdefault(len(each), []).append(index)
    if not by_length:
        return {}
    tables = [(rows, np.array([series[row] for row in rows])) for rows in by_length.values()]
    # Differences cancel a steady slowdown. For normal noise, their median size is 0.954 sigma.
    noise = np.median(np.abs(np.concatenate([np.diff(t).ravel() for _, t in tables]))) / 0.954
    found = {}
    for rows, table in tables:
        for window in _windows(table.shape[1]):
            ordered = np.sort(table[:, -window:])
            median, fifth = ordered[:, (window - 1) // 2], ordered[:, (window - 1) // 5]
            bar = max(_LEAST_EXCESS, _STANDARD_ERRORS * noise / math.sqrt(window))
            for row in np.flatnonzero((median >= bar) & (fifth >= bar - noise)):
                found[rows[row]] = Excess(float(median[row]), window)
    return found


def _windows(length: int) -> list[int]:
    windows = [_FIRST_WINDOW]
    while windows[-1] < length:
        windows.append(windows[-1] * 3 // 2)
    return [*windows[:-1], length]
