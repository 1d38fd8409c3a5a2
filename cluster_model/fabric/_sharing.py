"""Max-min fair sharing of links, from one start or finish to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_TIE = 1 + 1e-9


class Stream(NamedTuple):
    """Flows that advance together. At a rate of 1, they take `demands` from `links`."""

    links: NDArray[np.intp]
    demands: _Floats


class Stage(NamedTuple):
    """`work` units of a stream or, without one, seconds of waiting."""

    work: float
    stream: Stream | None = None


def fair_rates(capacities: _Floats, streams: Sequence[Stream]) -> _Floats:
    """Raise all rates alike, and freeze each stream when one of its links fills."""
    rates = np.full(len(streams), np.inf)
    if not streams:
        return rates
    owners = np.repeat(np.arange(len(streams)), [len(stream.links) for stream in streams])
    demands = np.concatenate([stream.demands for stream in streams])
    used, links = np.unique(np.concatenate([each.links for each in streams]), return_inverse=True)
    spare = capacities[used].astype(float)
    while len(links):
        levels = spare[links] / np.bincount(links, demands)[links]
        level = levels.min()
        rates[owners[levels <= level * _TIE]] = level
        rising = np.isinf(rates[owners])
        spare -= level * np.bincount(links[~rising], demands[~rising], len(spare))
        owners, links, demands = owners[rising], links[rising], demands[rising]
    return rates


def finish_times(capacities: _Floats, jobs: Sequence[Sequence[Stage]]) -> list[list[float]]:
    """When each stage ends, if all the jobs start at once and each runs its stages in turn."""
    ends: list[list[float]] = [[] for _ in jobs]
    running = [job for job, stages in enumerate(jobs) if stages]
    left = np.array([stages[0].work if stages else 0 for stages in jobs], dtype=float)
    now = 0.0
    while running:
        streams = {job: each for job in running if (each := jobs[job][len(ends[job])].stream)}
        rates = np.ones(len(jobs))
        rates[list(streams)] = fair_rates(capacities, list(streams.values()))
        needs = left[running] / rates[running]
        now += (step := float(needs.min()))
        left[running] -= step * rates[running]
        for job in np.array(running)[needs <= step * _TIE]:
            ends[job].append(now)
            if len(ends[job]) < len(jobs[job]):
                left[job] = jobs[job][len(ends[job])].work
        running = [job for job in running if len(ends[job]) < len(jobs[job])]
    return ends
