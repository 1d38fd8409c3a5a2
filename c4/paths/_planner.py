"""One controller for the connections of all jobs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from c4.paths._flows import Flow, Link, Path, Route, ports

Probe = Callable[[Path], float]
"""Measures an idle path: its speed as a share of the nominal one, so 0 for a dead path."""

# A path costs this norm of its links' utilisations: nearly its busiest link's, but with the others
# breaking ties, where the maximum alone would get stuck.
_POWER = 256
# Smaller differences move no traffic, so that noise cannot make the load oscillate.
_LOAD_HYSTERESIS = 0.002
_PROBE_HYSTERESIS = 0.02
_MOST_ROUNDS = 200
# Bounds the time of one rebalancing. It is reached only with so many flows that each is small.
_MOST_TRIES = 30_000
_DEAD = 1e-6


@dataclass(eq=False)
class _Choice:
    """The paths between two ends, which every flow between them shares."""

    paths: tuple[Path, ...]
    links: NDArray[np.intp]  # a row for each path, padded with a link that is never busy
    ports: list[NDArray[np.intp]]
    dead: NDArray[np.bool_] = field(init=False)  # by path
    # For each port that has live paths: those, and their links with a column for each path.
    usable: list[tuple[NDArray[np.intp], NDArray[np.intp]]] = field(init=False)

    def update(self, health: NDArray[np.float64]) -> None:
        self.dead = health[self.links].min(axis=1) <= _DEAD
        alive = (port[~self.dead[port]] for port in self.ports)
        self.usable = [(paths, self.links[paths].T.copy()) for paths in alive if len(paths)]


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
        try:
            self.rebalance()
        except ValueError:
            self.release(job)
            raise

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
        for choice in self._choices.values():
            choice.update(self._health)
        for flow in flows:
            if any(flow.choice.dead[path] for path in flow.sent):
                self._close(flow)
        for flow in sorted(flows, key=lambda flow: -flow.rate):
            if not flow.sent:
                self._open(flow)
        tries = _MOST_TRIES
        for _ in range(_MOST_ROUNDS):
            suffering = self._suffering(flows)[:tries]
            tries -= len(suffering)
            if not sum(map(self._shift, suffering)):
                break

    def _choice(self, flow: Flow) -> _Choice:
        if not 0 < flow.rate < np.inf:
            raise ValueError(f"a flow has the rate {flow.rate}, not a positive number")
        if (choice := self._choices.get((flow.paths, flow.bonded))) is None:
            groups = [np.array(group) for group in ports(flow)]
            try:
                rows = [[self._index[link] for link in pairwise(path)] for path in flow.paths]
            except KeyError as error:
                raise ValueError(f"a path takes the unknown link {error}") from error
            links = np.array(list(zip_longest(*rows, fillvalue=len(self._index)))).T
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
        choice = flow.choice
        if not choice.usable:
            source, *_, target = choice.paths[0]
            raise ValueError(f"every path from {source!r} to {target!r} is dead")
        rate = flow.rate / len(choice.usable)
        for paths, links in choice.usable:
            after = (self._load[links] + rate) * self._slowness[links]
            # Much as _cost, but far quicker.
            costs = after.max(axis=0) + after.sum(axis=0) / _POWER
            self._send(flow, int(paths[costs.argmin()]), rate)

    def _close(self, flow: _Placed) -> None:
        for path, rate in list(flow.sent.items()):
            self._send(flow, path, -rate)

    def _send(self, flow: _Placed, path: int, rate: float) -> None:
        self._load[flow.choice.links[path]] += rate
        flow.sent[path] = flow.sent.get(path, 0) + rate
        if not flow.sent[path]:
            del flow.sent[path]

    def _suffering(self, flows: list[_Placed]) -> list[_Placed]:
        overloaded = self._load * self._slowness > 1 + _LOAD_HYSTERESIS
        if not overloaded.any():
            return []
        congested = {each: overloaded[each.links].any(axis=1) for each in self._choices.values()}
        return [flow for flow in flows if any(congested[flow.choice][path] for path in flow.sent)]

    def _shift(self, flow: _Placed) -> bool:
        """Move bytes from the flow's dearest connection to its cheapest path."""
        links = flow.choice.links
        costs = _cost(self._load[links] * self._slowness[links])
        costs[flow.choice.dead] = np.inf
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
