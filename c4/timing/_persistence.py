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
_CHANCE = 1e-5  # at most, that any healthy series looks as slow in a window of that length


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
    raised = []
    for rows, table in tables:
        for window in _windows(table.shape[1]):
            ordered = np.sort(table[:, -window:])
            median, fifth = ordered[:, (window - 1) // 2], ordered[:, _spared(window)]
            bar = max(_LEAST_EXCESS, _STANDARD_ERRORS * noise / math.sqrt(window))
            for row in np.flatnonzero((median >= bar) & (fifth >= bar - noise)):
                raised.append((rows[row], Excess(float(median[row]), window), fifth[row]))
    return _beyond_chance(raised, series) if raised else {}


def _beyond_chance(
    raised: list[tuple[int, Excess, float]], series: Sequence[NDArray[np.float64]]
) -> dict[int, Excess]:
    """Among enough series, some pause several times running. The others show how likely that is."""
    from scipy.special import bdtrc

    suspects = {index for index, _, _ in raised}
    others = (each for index, each in enumerate(series) if index not in suspects)
    usual = np.sort(np.concatenate([[-math.inf], *others]))
    found = {}
    for index, excess, floor in raised:
        share = 1 - np.searchsorted(usual, floor) / len(usual)
        chance = bdtrc(excess.window - _spared(excess.window) - 1, excess.window, share)
        if chance * len(series) <= _CHANCE:
            found[index] = excess
    return found


def _spared(window: int) -> int:
    """How many of its samples need not be slow."""
    return (window - 1) // 5


def _windows(length: int) -> list[int]:
    windows = [_FIRST_WINDOW]
    while windows[-1] < length:
        windows.append(windows[-1] * 3 // 2)
    return [*windows[:-1], length]
