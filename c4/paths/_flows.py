"""Flows, and the baseline that hashes them onto paths."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

Link = tuple[Hashable, Hashable]
Path = tuple[Hashable, ...]
Route = Mapping[Path, float]  # one connection a path, and its share of the flow's bytes


class Flow(NamedTuple):
    """Traffic that wants `rate`, in the unit of the links' rates, and can take any of `paths`.

    With `bonded`, the paths start at a NIC, which sends by all of its ports at once.
    """

    paths: tuple[Path, ...]
    rate: float
    bonded: bool = False


def ports(flow: Flow) -> list[list[int]]:
    """The indices of the flow's paths, grouped by the port that they leave from."""
    if not flow.paths or len(flow.paths[0]) < 2:
        raise ValueError("a flow needs a path of at least one link")
    if not flow.bonded:
        return [list(range(len(flow.paths)))]
    groups: dict[Path, list[int]] = {}
    for index, path in enumerate(flow.paths):
        groups.setdefault(path[:2], []).append(index)
    return list(groups.values())


def ecmp(flows: Iterable[Flow], seed: int = 0, connections: int = 1) -> list[Route]:
    """Open `connections` from each port, with equal loads, on paths picked blind to the others."""
    if connections < 1:
        raise ValueError(f"a port has at least 1 connection, not {connections}")
    hashed = random.Random(seed).choice
    routes: list[Route] = []
    for flow in flows:
        picked = [flow.paths[hashed(port)] for port in ports(flow) * connections]
        routes.append({path: count / len(picked) for path, count in Counter(picked).items()})
    return routes
