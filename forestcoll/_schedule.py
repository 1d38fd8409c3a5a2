"""The output: weighted spanning trees, and the cut that proves that nothing is faster."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from math import lcm
from typing import Any, Literal, TypeVar

import msgspec

from forestcoll._topology import Link, Node

Collective = Literal["allgather", "reduce-scatter", "allreduce", "broadcast", "reduce"]
Algorithm = Literal["forestcoll", "ring", "tree"]
Path = tuple[Node, ...]
# The share of the whole buffer that each path carries.
Flows = Mapping[Path, Fraction]

Key = TypeVar("Key")

REDUCTIONS = ("reduce-scatter", "reduce")
ROOTED = ("broadcast", "reduce")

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
        hops: dict[Node, int] = {}
        for path in self.paths:
            hops[path[-1]] = max(hops.get(path[-1], 0), hops.get(path[0], 0) + 1)
        return max(hops.values(), default=0)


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
    @abstractmethod
    def depth(self) -> int: ...

    def flows(self, shards: Mapping[Node, Fraction]) -> Flows:
        return flows_of(self, shards)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(map(self.tree, chosen)) if isinstance(chosen, range) else self.tree(chosen)


@dataclass(frozen=True)
class Phase:
    """Trees that all run at once, and `shards`: the share of the buffer that each root owns.

    `algbw` is that of the phase with the links to itself; None with one GPU, where nothing moves.
    Only a phase that no other trees can beat has a `bottleneck`.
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
    `algbw` is the whole buffer's size over the time taken, in GB/s; None for one GPU.
    """

    collective: Collective
    gpus: tuple[Node, ...]
    algbw: Fraction | None
    phases: tuple[Phase, ...]
    algorithm: Algorithm = "forestcoll"
    overlapped: bool = False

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

    def to_json(self) -> str:
        phases = [_phase_fields(phase) for phase in self.phases]
        document = {
            "format": FORMAT,
            "algorithm": self.algorithm,
            "collective": self.collective,
            "gpus": self.gpus,
            "algbw": self.algbw,
            "depth": self.depth,
            **(
                phases[0] if len(phases) == 1 else {"overlapped": self.overlapped, "phases": phases}
            ),
        }
        return msgspec.json.encode(document, enc_hook=_as_text).decode()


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


def flows_of(trees: Iterable[Tree], shards: Mapping[Node, Fraction]) -> Flows:
    return add_up((tree.paths, shards[tree.root] * tree.share) for tree in trees)


def add_up(shares: Iterable[tuple[Iterable[Key], Fraction]]) -> dict[Key, Fraction]:
    """Total the share that each key is given. Counting in integers is ten times as fast."""
    listed = [(keys, *share.as_integer_ratio()) for keys, share in shares]
    scale = lcm(*{denominator for _, _, denominator in listed})
    totals: dict[Key, int] = {}
    for keys, numerator, denominator in listed:
        amount = numerator * scale // denominator
        for key in keys:
            totals[key] = totals.get(key, 0) + amount
    exact = {total: Fraction(total, scale) for total in set(totals.values())}
    return {key: exact[total] for key, total in totals.items()}


def throughput(links: Mapping[Link, Fraction], *flows: Flows) -> Fraction:
    """The algbw that the busiest link allows when all these flows run at once."""
    loads = add_up((pairwise(path), share) for each in flows for path, share in each.items())
    kinds = {
        (*links[link].as_integer_ratio(), *load.as_integer_ratio()) for link, load in loads.items()
    }
    return min(Fraction(a * d, b * c) for a, b, c, d in kinds)


def _phase_fields(phase: Phase) -> dict[str, Any]:
    cut = phase.bottleneck
    return {
        "collective": phase.collective,
        "algbw": phase.algbw,
        "depth": phase.depth,
        "bottleneck": cut
        and {
            "nodes": cut.nodes,
            "links": [[*link, bandwidth] for link, bandwidth in cut.links.items()],
            "bandwidth": cut.bandwidth,
            "share": cut.share,
        },
        "shards": list(phase.shards.items()),
        "trees": list(phase.trees),
    }


def _as_text(value: object) -> str:
    return f"{value.numerator}/{value.denominator}" if isinstance(value, Fraction) else str(value)
