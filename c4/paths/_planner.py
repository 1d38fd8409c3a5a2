"""One controller for the connections of all jobs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from c4.paths._flows import Flow, Link, Path, Route, ports

Probe = Callable[[Path], float]
"""Measures an idle path: its speed as a share of the nominal one, so 0 for a dead path."""

# A path costs this norm of its links' utilisations: nearly its busiest link's, but with the others
# breaking ties, where the maximum alone would get stuck.
_POWER = 64
# Smaller differences move no traffic, so that noise cannot make the load oscillate.
_LOAD_HYSTERESIS = 0.002
_PROBE_HYSTERESIS = 0.02
_MOST_ROUNDS = 200
_DEAD = 1e-6


@dataclass
class _Choice:
    """The paths between two ends, which every flow between them shares."""

    paths: tuple[Path, ...]
    links: NDArray[np.intp]  # a row for each path, padded with a link that is never busy
    ports: list[NDArray[np.intp]]


@dataclass
class _Placed:
    choice: _Choice
    rate: float
    sent: dict[int, float] = field(default_factory=dict)  # by path


class Planner:
    """Gives each new connection the least loaded healthy path, then relieves overloaded links.

    `links` are the nominal rates. The real ones are learnt only through `probe`.
    """

    def __init__(self, links: Mapping[Link, float], probe: Probe | None = None) -> None:
        for link, rate in links.items():
            if not rate > 0:
                raise ValueError(f"link {link} has the rate {rate}, not a positive number")
        self._index = {link: index for index, link in enumerate(links)}
        self._nominal = np.array([*links.values(), np.inf], dtype=float)
        self._health = np.ones_like(self._nominal)
        self._slowness = 1 / self._nominal
        self._load = np.zeros_like(self._nominal)
        self._probe = probe
        self._choices: dict[tuple[tuple[Path, ...], bool], _Choice] = {}
        self._jobs: dict[Hashable, list[_Placed]] = {}

    def allocate(self, job: Hashable, flows: Iterable[Flow]) -> None:
        """Open a job's connections, in place of any that it had. Those of others may shift."""
        placed = [_Placed(self._choice(flow), flow.rate) for flow in flows]
        self.release(job)
        self._jobs[job] = placed
        self.rebalance()

    def release(self, job: Hashable) -> None:
        for flow in self._jobs.pop(job, ()):
            self._close(flow)

    def routes(self, job: Hashable) -> list[Route]:
        """The present route of each of the job's flows."""
        return [
            {flow.choice.paths[path]: rate / flow.rate for path, rate in flow.sent.items()}
            for flow in self._jobs[job]
        ]

    def rebalance(self) -> None:
        """Probe again, leave dead paths, and shift load off overloaded links.

        Raises `ValueError` if some flow has only dead paths.
        """
        flows = list(chain.from_iterable(self._jobs.values()))
        if self._probe:
            self._survey(self._probe)
            for flow in flows:
                if self._health[flow.choice.links[list(flow.sent)]].min(initial=1) <= _DEAD:
                    self._close(flow)
        for flow in sorted(flows, key=lambda flow: -flow.rate):
            if not flow.sent:
                self._open(flow)
        for _ in range(_MOST_ROUNDS):
            if not self._overloaded(slice(None)) or not sum(map(self._shift, flows)):
                break

    def _choice(self, flow: Flow) -> _Choice:
        if not 0 < flow.rate < np.inf:
            raise ValueError(f"a flow has the rate {flow.rate}, not a positive number")
        if (choice := self._choices.get((flow.paths, flow.bonded))) is None:
            groups = [np.array(group) for group in ports(flow)]
            links = np.full((len(flow.paths), max(map(len, flow.paths))), len(self._index))
            try:
                for row, path in zip(links, flow.paths, strict=True):
                    row[: len(path) - 1] = [self._index[link] for link in pairwise(path)]
            except KeyError as error:
                raise ValueError(f"a path takes the unknown link {error}") from error
            choice = self._choices[flow.paths, flow.bonded] = _Choice(flow.paths, links, groups)
        return choice

    def _survey(self, probe: Probe) -> None:
        """A link is as healthy as the best path through it."""
        found = np.full_like(self._health, -1)
        for choice in self._choices.values():
            speeds = np.clip([probe(path) for path in choice.paths], _DEAD, 1)
            np.maximum.at(found, choice.links, speeds[:, None])
        changed = (found > 0) & (abs(found - self._health) > _PROBE_HYSTERESIS * self._health)
        self._health[changed] = found[changed]
        self._slowness = 1 / (self._nominal * self._health)

    def _open(self, flow: _Placed) -> None:
        links = flow.choice.links
        alive = self._health[links].min(axis=1) > _DEAD
        usable = [paths for port in flow.choice.ports if len(paths := port[alive[port]])]
        if not usable:
            source, *_, target = flow.choice.paths[0]
            raise ValueError(f"every path from {source!r} to {target!r} is dead")
        rate = flow.rate / len(usable)
        for paths in usable:
            after = (self._load[links[paths]] + rate) * self._slowness[links[paths]]
            self._send(flow, int(paths[_cost(after).argmin()]), rate)

    def _close(self, flow: _Placed) -> None:
        for path, rate in list(flow.sent.items()):
            self._send(flow, path, -rate)

    def _send(self, flow: _Placed, path: int, rate: float) -> None:
        self._load[flow.choice.links[path]] += rate
        flow.sent[path] = flow.sent.get(path, 0) + rate
        if not flow.sent[path]:
            del flow.sent[path]

    def _overloaded(self, links: NDArray[np.intp] | slice) -> bool:
        return bool((self._load[links] * self._slowness[links]).max() > 1 + _LOAD_HYSTERESIS)

    def _shift(self, flow: _Placed) -> bool:
        """Move bytes from the flow's dearest connection to its cheapest path."""
        links = flow.choice.links
        if not self._overloaded(links[list(flow.sent)]):
            return False
        costs = _cost(self._load[links] * self._slowness[links])
        costs[self._health[links].min(axis=1) <= _DEAD] = np.inf
        worst, best = max(flow.sent, key=costs.__getitem__), int(costs.argmin())
        old, new = set(links[worst].tolist()), set(links[best].tolist())
        left, joined = list(old - new), list(new - old)
        high, low = (_cost(self._load[each] * self._slowness[each]) for each in (left, joined))
        if high <= low * (1 + _LOAD_HYSTERESIS):
            return False
        # The norms cannot change faster than this, so they never cross, and the total cost falls.
        steepest = _cost(self._slowness[left]) + _cost(self._slowness[joined])
        rate = min(flow.sent[worst], float((high - low) / steepest))
        self._send(flow, worst, -rate)
        self._send(flow, best, rate)
        return True


def _cost(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The norm of each row, scaled so that the powers cannot overflow."""
    top = values.max(axis=-1, initial=1e-300, keepdims=True)
    norms: NDArray[np.float64] = top[..., 0] * np.linalg.norm(values / top, _POWER, axis=-1)
    return norms
