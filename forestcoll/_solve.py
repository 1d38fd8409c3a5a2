"""Each collective in terms of out-trees. A reduction runs those of the transpose backwards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from random import Random
from typing import TYPE_CHECKING, Any

from forestcoll import _allreduce
from forestcoll._boxes import by_symmetry
from forestcoll._copies import Copies
from forestcoll._forest import Problem
from forestcoll._group import check_size, check_switches, usable_part
from forestcoll._merged import by_merging
from forestcoll._multicast import Multicast
from forestcoll._schedule import (
    REDUCTIONS,
    Bottleneck,
    Collective,
    Flows,
    Forest,
    Phase,
    Schedule,
    Tree,
    idle,
    in_turn,
    overlapping,
    steps_of,
    throughput,
)
from forestcoll._topology import Link, Node, Topology, TopologyError

if TYPE_CHECKING:
    import networkx

# Numbers of GPUs at which trees that ignore the symmetry can be much shallower, and are affordable.
_WORTH_A_SECOND_TRY = range(33, 129)
_SMALL, _OTHER_ORDERS = 12, 3


def solve(
    topology: Topology | networkx.Graph[Any],
    collective: Collective = "allgather",
    *,
    gpus: Iterable[Node] | None = None,
    root: Node | None = None,
    relay: bool = False,
    trees_per_root: int | None = None,
    multicast: Iterable[Node] = (),
    overlap: bool = True,
) -> Schedule:
    """Return the schedule of highest throughput.

    `gpus` is the group that takes part, by default all. GPUs outside it are left alone, unless
    `relay` lets them forward as switches do. `root` is that of a broadcast or reduce, by default
    the group's first GPU. With `trees_per_root`, every share is a multiple of one over that number.
    `multicast` names the switches that can copy and add data. An allreduce is a reduce-scatter and
    then an allgather, unless `overlap` is allowed and faster; it is not with `trees_per_root`.

    Raises `TopologyError`, naming the node or link at fault.
    """
    if not isinstance(topology, Topology):
        topology = Topology.from_networkx(topology)
    if unknown := (capable := dict.fromkeys(multicast)).keys() - topology.switches:
        raise TopologyError(f"{min(map(repr, unknown))} cannot multicast: it is not a switch")
    if trees_per_root is not None and trees_per_root < 1:
        raise TopologyError(f"a root needs at least 1 tree, not {trees_per_root}")
    topology, shards = usable_part(topology, collective, gpus, root, relay)
    if len(topology.compute) == 1:
        return idle("forestcoll", collective, topology.compute[0])
    check_size(topology.compute, topology.switches, topology.links, symmetric=True)
    check_switches(topology, collective)

    request = _Request(topology, tuple(filter(capable.__contains__, topology.switches)))
    problem = Problem(topology.compute, topology.switches, topology.links, shards)
    phases = request.phases(problem, collective, trees_per_root)
    schedule = in_turn("forestcoll", collective, topology.compute, phases)
    if collective == "allreduce" and overlap and not trees_per_root:
        schedule = max(request.allreduces(problem, schedule), key=lambda each: each.algbw or 0)
    return replace(schedule, multicast=request.multicast)


def _out_trees(problem: Problem, count: int | None = None) -> tuple[Sequence[Tree], Bottleneck]:
    if found := _of_identical_boxes(problem):
        copies, cut = found
        if not count and len(problem.gpus) in _WORTH_A_SECOND_TRY and copies.depth > 2:
            trees = problem.trees(only_shortest=True)
            if trees and _depth(trees) < copies.depth:
                return trees, cut
        if not count or all(count % each.share.denominator == 0 for each in copies.patterns):
            return found
    trees = problem.equal_trees(count) if count else _shallowest(problem)
    return trees, problem.cut_around(problem.tight_nodes)


def _shallowest(problem: Problem) -> Sequence[Tree]:
    """The order of the nodes steers each guess, so a small network is solved in several."""
    best, rng = problem.trees(), Random(0)
    for _ in range(_OTHER_ORDERS if len(problem.gpus) <= _SMALL else 0):
        if _depth(best) <= 2:
            break
        gpus, switches = (rng.sample(each, len(each)) for each in (problem.gpus, problem.switches))
        other = Problem(tuple(gpus), tuple(switches), problem.links, problem.shards)
        best = min(best, other.trees(), key=_depth)
    return tuple(sorted(best, key=lambda tree: problem.gpus.index(tree.root)))


def _depth(trees: Sequence[Tree]) -> int:
    return max(tree.depth for tree in trees)


def _of_identical_boxes(problem: Problem) -> tuple[Copies, Bottleneck] | None:
    def solve_box(box: Problem) -> Sequence[Tree]:
        return _out_trees(box)[0]

    if len(problem.shards) == 1:
        return None
    is_large = len(problem.gpus) >= _WORTH_A_SECOND_TRY.start
    return by_symmetry(problem, solve_box) or (by_merging(problem, solve_box) if is_large else None)


@dataclass(frozen=True)
class _Request:
    topology: Topology
    multicast: tuple[Node, ...]

    def phases(self, problem: Problem, collective: Collective, count: int | None) -> list[Phase]:
        phases, last = [], None
        for step in steps_of(collective):
            links = _transposed(problem.links) if step in REDUCTIONS else problem.links
            # Where every link is duplex, the halves of an allreduce share one solution.
            if links != last:
                own = problem if links == problem.links else problem.with_links(links)
                (trees, cut), last = _out_trees(own, count), links
            phases.append(self._phase(step, trees, problem.shards, cut, is_optimal=not count))
        return phases

    def allreduces(self, problem: Problem, halves: Schedule) -> Iterator[Schedule]:
        """Yield the candidates, the simplest first."""
        yield halves
        gpus, links = problem.gpus, problem.links
        assert halves.algbw
        if self.multicast:
            # Multicast frees the GPUs' way out, and aggregation their way in.
            yield overlapping("forestcoll", gpus, links, halves.phases)
        if len(gpus) > _allreduce.MAX_GPUS or len(links) > _allreduce.MAX_LINKS:
            return
        programmes = [] if _allreduce.is_unbeatable(problem, halves.algbw) else [problem]
        if self.multicast:
            # Such switches can also be planned for as GPUs that own no shard.
            others = tuple(switch for switch in problem.switches if switch not in self.multicast)
            programmes.append(Problem(gpus + self.multicast, others, links, problem.shards))
        for parts, prices in filter(None, map(_allreduce.divide, programmes)):
            if (algbw := min(part.algbw for part in parts)) > halves.algbw:
                phases = [
                    self._phase(step, part.trees(algbw), part.shards)
                    for step, part in zip(steps_of("allreduce"), parts, strict=True)
                ]
                yield replace(overlapping("forestcoll", gpus, links, phases), prices=prices)

    def _phase(
        self,
        step: Collective,
        trees: Sequence[Tree],
        shards: Mapping[Node, Fraction],
        cut: Bottleneck | None = None,
        is_optimal: bool = False,
    ) -> Phase:
        if self.multicast:
            trees = Multicast(trees, frozenset(self.multicast))
        if step in REDUCTIONS:
            trees = _Backwards(Phase(step, None, None, trees, shards))
            cut = cut and replace(cut, links=_transposed(cut.links))
        phase = Phase(step, None, cut, trees, shards)
        if cut and is_optimal:
            return replace(phase, algbw=cut.bandwidth / cut.share)
        return replace(phase, algbw=throughput(self.topology.links, phase.flows))


def _transposed(links: Mapping[Link, Fraction]) -> dict[Link, Fraction]:
    return {(target, source): rate for (source, target), rate in links.items()}


@dataclass(frozen=True)
class _Backwards(Forest):
    forwards: Phase

    def __len__(self) -> int:
        return len(self.forwards.trees)

    def tree(self, index: int) -> Tree:
        return self.forwards.trees[index].backwards()

    @property
    def depth(self) -> int:
        return self.forwards.depth

    def flows(self, shards: Mapping[Node, Fraction]) -> Flows:
        return {path[::-1]: share for path, share in self.forwards.flows.items()}
