"""The input: GPUs, switches and directed links, checked where they enter."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import networkx

Node = Hashable
Link = tuple[Node, Node]
_LARGEST_FILE = 128 << 20


class TopologyError(ValueError):
    """The topology is malformed, or the collective asked for cannot be scheduled on it."""


class _TopologyFile(msgspec.Struct):
    compute: list[str | int]
    # Bandwidths are checked later, by a message that names the link.
    links: list[tuple[str | int, str | int, Any]]
    switches: list[str | int] = []


@dataclass(frozen=True, init=False)
class Topology:
    """A directed graph of GPUs (`compute`), which copy and add data, and switches, which forward.

    Each link is given as `(source, target, GB/s)` for one direction. Parallel links add up.
    """

    compute: tuple[Node, ...]
    switches: tuple[Node, ...]
    links: Mapping[Link, Fraction]

    def __init__(
        self,
        compute: Iterable[Node],
        switches: Iterable[Node],
        links: Iterable[tuple[Node, Node, float | Fraction | Decimal]],
    ) -> None:
        object.__setattr__(self, "compute", tuple(compute))
        object.__setattr__(self, "switches", tuple(switches))
        if not self.compute:
            raise TopologyError("the topology has no GPU")
        # Links share these objects, which makes every later look-up quicker.
        nodes = {}
        for node, count in Counter(self.compute + self.switches).items():
            if count > 1:
                raise TopologyError(f"node {node!r} is listed {count} times")
            nodes[node] = node
        bandwidths: dict[Link, Fraction] = {}
        last, rate = None, None
        for source, target, value in links:
            try:
                link = nodes[source], nodes[target]
            except KeyError as end:
                raise _bad_link(
                    (source, target), f": {end} is neither a GPU nor a switch"
                ) from None
            if source == target:
                raise _bad_link(link, " joins a node to itself")
            # Rates come in runs, and a fraction is slow to look up.
            if value is not last:
                last, rate = value, _exact(value) if isinstance(value, Hashable) else None
            if rate is None:
                expected = "a positive number from 1e-30 to 1e30"
                raise _bad_link(link, f": the bandwidth is {value!r}, not {expected}")
            bandwidths[link] = bandwidths[link] + rate if link in bandwidths else rate
        object.__setattr__(self, "links", bandwidths)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Topology:
        """Read `{"compute": [...], "switches": [...], "links": [[source, target, GB/s], ...]}`."""
        if os.path.isfile(path) and os.path.getsize(path) > _LARGEST_FILE:
            raise TopologyError(f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB")
        try:
            file = msgspec.convert(json.loads(Path(path).read_bytes()), _TopologyFile)
        except OSError as error:
            raise TopologyError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise TopologyError(f"{path} is not a topology in JSON: {error}") from error
        return cls(file.compute, file.switches, file.links)

    @classmethod
    def from_networkx(cls, graph: networkx.Graph[Any]) -> Topology:
        """Convert a graph whose edges have a `bandwidth` and whose switches have `switch=True`.

        An undirected edge has that bandwidth in each direction.
        """
        nodes = graph.nodes(data=True)
        links: Iterable[Any] = graph.to_directed(as_view=True).edges(data="bandwidth")
        return cls(
            [node for node, attributes in nodes if not attributes.get("switch")],
            [node for node, attributes in nodes if attributes.get("switch")],
            links,
        )


def _bad_link(link: Link, fault: str) -> TopologyError:
    return TopologyError(f"link {link[0]!r} -> {link[1]!r}{fault}")


@lru_cache(typed=True)
def _exact(value: Any) -> Fraction | None:
    """Return a valid bandwidth by way of its digits, so that 23.98 is 1199/50; or else None."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        return Fraction(str(value)) if 1e-30 <= float(value) <= 1e30 else None
    except OverflowError:
        return None
