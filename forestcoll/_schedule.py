"""The output: weighted spanning trees, and the cut that proves that nothing is faster."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from math import lcm
from typing import Any, Literal

import msgspec

from forestcoll._exact import add_up, totals
from forestcoll._topology import Link, Node

Collective = Literal["allgather", "reduce-scatter", "allreduce", "broadcast", "reduce"]
Algorithm = Literal["forestcoll", "ring", "tree"]
Path = tuple[Node, ...]
# The share of the whole buffer that each path carries.
Flows = Mapping[Path, Fraction]


REDUCTIONS = ("reduce-scatter", "reduce")
ROOTED = ("broadcast", "reduce")

# Seconds for each GPU-to-GPU hop: an assumption, not a measurement.
HOP_LATENCY = 10e-6

# 1: the first format.
FORMAT = 1


@dataclass(frozen=True)
class Tree:
    """A spanning tree of the GPUs that carries `share` of its root's data.

    Each path is `(gpu, switch..., gpu)` in the direction that data flows: away from the root, or
    towards it in a reduction. A GPU's incoming paths come before its outgoing ones.
    """

    root: Node
    share: Fraction
    paths: tuple[Path, ...]

    @property
    def depth(self) -> int:
        """The most GPU-to-GPU hops between the root and a leaf."""
        return max(hops_to(self.paths).values(), default=0)

    def backwards(self) -> Tree:
        return Tree(self.root, self.share, tuple([path[::-1] for path in self.paths[::-1]]))


def hops_to(paths: Iterable[Path]) -> dict[Node, int]:
    """The hops that data has made when the last of it reaches each receiver."""
    hops: dict[Node, int] = {}
    for path in paths:
        hops[path[-1]] = max(hops.get(path[-1], 0), hops.get(path[0], 0) + 1)
    return hops


@dataclass(frozen=True)
class Bottleneck:
    """A cut that `share` of the buffer has to cross, which bounds algbw by `bandwidth / share`.

    `links` are those that enter `nodes`; in a reduction, those that leave them.
    """

    nodes: tuple[Node, ...]
    links: Mapping[Link, Fraction]
    share: Fraction

    @property
    def bandwidth(self) -> Fraction:
        return sum(self.links.values(), Fraction(0))


class Forest(Sequence[Tree]):
    """Trees that follow a pattern. They are made when read, since they hold N² paths or more."""

    @abstractmethod
    def tree(self, index: int) -> Tree: ...

    @property
    def depth(self) -> int:
        return max(tree.depth for tree in self)

    def flows(self, shards: Mapping[Node, Fraction]) -> Flows:
        return flows_of(self, shards)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(map(self.tree, chosen)) if isinstance(chosen, range) else self.tree(chosen)


@dataclass(frozen=True)
class Phase:
    """Trees that all run at once, and `shards`: the share of the buffer that each root owns.

    `algbw` is that of the phase with the links to itself; None with one GPU, where nothing moves.
    A baseline has no `bottleneck`, nor has a half of the linear programme's allreduce.
    """

    collective: Collective
    algbw: Fraction | None
    bottleneck: Bottleneck | None
    trees: Sequence[Tree]
    shards: Mapping[Node, Fraction]

    @cached_property
    def depth(self) -> int:
        trees = self.trees
        return trees.depth if isinstance(trees, Forest) else max(tree.depth for tree in trees)

    @cached_property
    def flows(self) -> Flows:
        """The share of the whole buffer that each path carries, over all trees."""
        trees, shards = self.trees, self.shards
        return trees.flows(shards) if isinstance(trees, Forest) else flows_of(trees, shards)


@dataclass(frozen=True)
class Schedule:
    """A collective as phases: two for allreduce, otherwise one.

    They run in turn or, if `overlapped`, as one pipeline that shares the links.
    `algbw` is the whole buffer's size over the time taken, in GB/s; None for one GPU. Within one
    tree, paths that share their way to one of the `multicast` switches send the data there once.
    `prices` take the place of a bottleneck where the linear programme was used: the most algbw
    that each added GB/s of a link can bring.
    """

    collective: Collective
    gpus: tuple[Node, ...]
    algbw: Fraction | None
    phases: tuple[Phase, ...]
    algorithm: Algorithm = "forestcoll"
    overlapped: bool = False
    multicast: tuple[Node, ...] = ()
    prices: Mapping[Link, Fraction] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """GPU-to-GPU hops from start to end, which set the latency."""
        return sum(phase.depth for phase in self.phases)

    @cached_property
    def flows(self) -> Flows:
        """The share of the whole buffer that each path carries, over all phases."""
        return add_up(
            ((path,), share) for phase in self.phases for path, share in phase.flows.items()
        )

    @cached_property
    def chunks(self) -> int:
        """The fewest equal parts of the buffer of which every tree carries a whole number."""
        shares = (
            phase.shards[tree.root] * tree.share for phase in self.phases for tree in phase.trees
        )
        return lcm(*{share.denominator for share in shares})

    def seconds(self, size: int, latency: float = HOP_LATENCY) -> float:
        """Model the time for a whole buffer of `size` bytes, as a full pipeline of `depth` hops."""
        return self.depth * latency + float(size / self.algbw) / 1e9 if self.algbw else 0.0

    def to_json(self) -> str:
        return "".join(self.json_pieces())

    def json_pieces(self) -> Iterator[str]:
        """Yield the JSON a tree at a time, since all of it may not fit in memory."""
        own: dict[str, Any] = {
            "format": FORMAT,
            "algorithm": self.algorithm,
            "collective": self.collective,
            "gpus": self.gpus,
            "multicast": self.multicast,
            "algbw": self.algbw,
            "depth": self.depth,
        }
        if len(self.phases) == 1:
            yield from _phase_json(self.phases[0], own)
            return
        own |= {"overlapped": self.overlapped, "prices": _listed(self.prices)}
        yield from _with_list(own, "phases", (_phase_json(phase, {}) for phase in self.phases))


def steps_of(collective: Collective) -> tuple[Collective, ...]:
    return ("reduce-scatter", "allgather") if collective == "allreduce" else (collective,)


def idle(algorithm: Algorithm, collective: Collective, gpu: Node) -> Schedule:
    trees, shards = (Tree(gpu, Fraction(1), ()),), {gpu: Fraction(1)}
    phases = tuple(Phase(step, None, None, trees, shards) for step in steps_of(collective))
    return Schedule(collective, (gpu,), None, phases, algorithm)


def in_turn(
    algorithm: Algorithm, collective: Collective, gpus: tuple[Node, ...], phases: Sequence[Phase]
) -> Schedule:
    algbw = 1 / sum((1 / phase.algbw for phase in phases if phase.algbw), Fraction(0))
    return Schedule(collective, gpus, algbw, tuple(phases), algorithm)


def overlapping(
    algorithm: Algorithm,
    gpus: tuple[Node, ...],
    links: Mapping[Link, Fraction],
    phases: Sequence[Phase],
) -> Schedule:
    algbw = throughput(links, *(phase.flows for phase in phases))
    return Schedule("allreduce", gpus, algbw, tuple(phases), algorithm, overlapped=True)


def flows_of(trees: Iterable[Tree], shards: Mapping[Node, Fraction]) -> Flows:
    return add_up((tree.paths, shards[tree.root] * tree.share) for tree in trees)


def throughput(links: Mapping[Link, Fraction], *flows: Flows) -> Fraction:
    """The algbw that the busiest link allows when all these flows run at once."""
    loads, scale = totals((pairwise(path), share) for each in flows for path, share in each.items())
    kinds = {(*links[link].as_integer_ratio(), load) for link, load in loads.items()}
    return min(Fraction(top * scale, bottom * load) for top, bottom, load in kinds)


def _phase_json(phase: Phase, fields: dict[str, Any]) -> Iterator[str]:
    cut = phase.bottleneck
    fields = fields | {
        "collective": phase.collective,
        "algbw": phase.algbw,
        "depth": phase.depth,
        "bottleneck": cut
        and {
            "nodes": cut.nodes,
            "links": _listed(cut.links),
            "bandwidth": cut.bandwidth,
            "share": cut.share,
        },
        "shards": list(phase.shards.items()),
    }
    return _with_list(fields, "trees", ([_json(tree)] for tree in phase.trees))


def _with_list(fields: dict[str, Any], name: str, items: Iterable[Iterable[str]]) -> Iterator[str]:
    yield _json(fields | {name: []}).removesuffix("]}")
    for number, pieces in enumerate(items):
        yield "," if number else ""
        yield from pieces
    yield "]}"


def _listed(links: Mapping[Link, Fraction]) -> list[list[object]]:
    return [[*link, value] for link, value in links.items()]


def _json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=_as_text).decode()


def _as_text(value: object) -> str:
    return f"{value.numerator}/{value.denominator}" if isinstance(value, Fraction) else str(value)
