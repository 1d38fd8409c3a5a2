"""Solves identical boxes by solving one, beside a single GPU that stands for all the others.

A tree has three parts: a *home* tree in its root's box, a *guest* tree by which the data spreads
in each other box, and an *exit* from home for each place where the guest tree comes in. Cuts of the
small problem are cuts of the whole, so trees that reach its optimum are optimal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from forestcoll._exact import add_up, in_integers
from forestcoll._flow import pull, reduce_arc
from forestcoll._forest import Problem
from forestcoll._schedule import Bottleneck, Forest, Path, Tree, hops_to
from forestcoll._search import State
from forestcoll._symmetry import find_symmetry
from forestcoll._topology import Link, Node

_OTHERS = object()


class _Pattern(NamedTuple):
    """A tree of the first box. Each of `crossings` is an exit up to the core, and the way down."""

    share: Fraction
    home: Tree
    crossings: tuple[tuple[Path, Path], ...]
    spread: tuple[Path, ...]


@dataclass(frozen=True)
class Copies(Forest):
    """Each pattern, with each box as its home. `names` give the first box's nodes in every box."""

    patterns: Sequence[_Pattern]
    names: list[dict[Node, Node]]

    def __len__(self) -> int:
        return len(self.names) * len(self.patterns)

    def tree(self, index: int) -> Tree:
        box, pattern = divmod(index, len(self.patterns))
        return self._tree(self.patterns[pattern], box, self.names[box + 1 :] + self.names[:box])

    @property
    def shares(self) -> set[Fraction]:
        return {pattern.share for pattern in self.patterns}

    @cached_property
    def depth(self) -> int:
        return max(self._tree(pattern, 0, self.names[1:2]).depth for pattern in self.patterns)

    def _tree(self, pattern: _Pattern, box: int, others: Sequence[Mapping[Node, Node]]) -> Tree:
        home = self.names[box].__getitem__
        paths = [tuple(map(home, path)) for path in pattern.home.paths]
        for up, down in pattern.crossings:
            start = tuple(map(home, up))
            paths += [(*start, *map(names.__getitem__, down)) for names in others]
        paths += [
            tuple(map(names.__getitem__, path)) for names in others for path in pattern.spread
        ]
        return Tree(home(pattern.home.root), pattern.share, tuple(paths))


def by_symmetry(
    whole: Problem, solve: Callable[[Problem], Sequence[Tree]]
) -> tuple[Copies, Bottleneck] | None:
    """Return optimal trees for equal shards, if there are identical boxes and this method works."""
    if not (found := find_symmetry(State.of(whole.inflow, [1] * len(whole.gpus)))):
        return None
    core, *boxes = (
        tuple(whole.nodes[node] for node in part) for part in (found.core, *found.boxes)
    )
    size = len(whole.gpus) // len(boxes)
    gpus, switches, own = boxes[0][:size], boxes[0][size:], set(boxes[0])
    inner = {link: rate for link, rate in whole.links.items() if own.issuperset(link)}
    links = _with_others(whole.links, own)
    foreign = Fraction(len(boxes) - 1, len(boxes))
    shards = {gpu: whole.shards[gpu] for gpu in gpus}
    core = tuple(
        switch for switch in core if (switch, _OTHERS) in links or (_OTHERS, switch) in links
    )

    def box_problem(links: Mapping[Link, Fraction], shards: Mapping[Node, Fraction]) -> Problem:
        return Problem((*gpus, _OTHERS), switches + core, links, shards)

    small = box_problem(links, {**shards, _OTHERS: foreign})
    home = Problem(gpus, switches, inner, dict.fromkeys(gpus, Fraction(1, size)))
    if not small.algbw or not home.algbw:
        return None
    algbw, tight = small.algbw, set(small.tight_nodes)
    cut = whole.cut_around(
        node for node in whole.nodes if (node if node in own else _OTHERS) in tight
    )
    if cut.bandwidth != algbw * cut.share:
        return None

    homes = solve(home)
    if (left := _less(links, homes, algbw / len(whole.gpus))) is None:
        return None
    visit = box_problem(left, {_OTHERS: Fraction(1)})
    if visit.algbw < algbw * foreign:
        return None
    guests = visit.trees(algbw * foreign)
    left = _less(left, guests, algbw * foreign)
    assert left is not None
    # In units of the whole of a guest's data.
    rooms = {link: rate / (algbw * foreign) for link, rate in left.items() if _OTHERS not in link}
    if not (patterns := _joined(gpus, homes, guests, rooms)):
        return None
    names = [dict(zip(boxes[0] + core, box + core, strict=True)) for box in boxes]
    return Copies(patterns, names), cut


def _with_others(links: Mapping[Link, Fraction], box: set[Node]) -> dict[Link, Fraction]:
    """The box's links, and the core's to `_OTHERS`, which are as wide as its links to the box."""
    kept = {link: rate for link, rate in links.items() if not box.isdisjoint(link)}
    return kept | add_up(
        ([(target, _OTHERS) if source in box else (_OTHERS, source)], rate)
        for (source, target), rate in kept.items()
        if source not in box or target not in box
    )


def _less(
    links: Mapping[Link, Fraction], trees: Sequence[Tree], rate: Fraction
) -> dict[Link, Fraction] | None:
    """What is left of the links while each root sends at `rate`; None if that is too much."""
    used = add_up(
        ([link for path in tree.paths for link in pairwise(path)], tree.share) for tree in trees
    )
    left = {**links, **{link: links[link] - rate * share for link, share in used.items()}}
    return None if min(left.values()) < 0 else {link: rate for link, rate in left.items() if rate}


class _Draft(NamedTuple):
    weight: int
    # The guest tree's paths from the core, tallest first, and its others.
    entries: Sequence[Path]
    spread: tuple[Path, ...]
    home: int = -1
    exits: tuple[Path, ...] = ()


def _joined(
    gpus: Sequence[Node],
    homes: Sequence[Tree],
    guests: Sequence[Tree],
    rooms: Mapping[Link, Fraction],
) -> list[_Pattern] | None:
    """Give each guest tree a home tree and exits. The root itself feeds its tallest part."""
    amounts: dict[object, Fraction] = {link: rooms[link] for link in rooms}
    amounts |= {number: tree.share / len(gpus) for number, tree in enumerate(homes)}
    amounts |= {~number: tree.share for number, tree in enumerate(guests)}
    whole, scale = in_integers(amounts)
    drafts = [_draft(tree, whole[~number]) for number, tree in enumerate(guests)]
    needs: dict[Node, int] = {}
    for draft in drafts:
        for entry in draft.entries:
            needs[entry[0]] = needs.get(entry[0], 0) + draft.weight
    if not (exits := _exits(gpus, {link: whole[link] for link in rooms}, needs)):
        return None
    unused: dict[Node, dict[int, int]] = {gpu: {} for gpu in gpus}
    for number, tree in enumerate(homes):
        unused[tree.root][number] = whole[number]
    depths = [hops_to(tree.paths) for tree in homes]

    def with_next_exit(draft: _Draft) -> Iterator[_Draft]:
        entry, weight, home = draft.entries[len(draft.exits)], draft.weight, draft.home
        ways = exits[entry[0]]
        while portion := weight:
            if draft.exits:
                way = min(ways, key=lambda way: depths[home].get(way[0], 0))
            else:
                way = max(ways, key=lambda way: (bool(unused[way[0]]), way[0] == entry[-1]))
                trees = unused[way[0]] or next(filter(None, unused.values()))
                home = next(iter(trees))
                reduce_arc(trees, home, portion := min(weight, ways[way], trees[home]))
            reduce_arc(ways, way, portion := min(portion, ways[way]))
            weight -= portion
            yield draft._replace(weight=portion, home=home, exits=(*draft.exits, way))

    for step in range(max(len(draft.entries) for draft in drafts)):
        drafts = [
            piece
            for draft in drafts
            for piece in (with_next_exit(draft) if step < len(draft.entries) else [draft])
        ]
    return [
        _Pattern(
            Fraction(weight * len(gpus), scale),
            homes[home],
            tuple((up, down[1:]) for up, down in zip(ups, entries, strict=True)),
            spread,
        )
        for weight, entries, spread, home, ups in sorted(drafts, key=lambda draft: draft.home)
    ]


def _draft(guest: Tree, weight: int) -> _Draft:
    heights = hops_to(guest.backwards().paths)
    entries = [path[1:] for path in guest.paths if path[0] is _OTHERS]
    entries.sort(key=lambda path: -heights.get(path[-1], 0))
    return _Draft(weight, entries, tuple(path for path in guest.paths if path[0] is not _OTHERS))


def _exits(
    gpus: Sequence[Node], rooms: Mapping[Link, int], needs: Mapping[Node, int]
) -> dict[Node, dict[Path, int]] | None:
    """For each core switch, paths from GPUs that bring what it needs, by a maximum flow."""
    nodes = list(dict.fromkeys([*gpus, *needs, *(node for link in rooms for node in link)]))
    number = {node: index for index, node in enumerate(nodes)}
    inflow: list[dict[int, int]] = [{} for _ in range(len(nodes) + 1)]
    for (source, target), room in rooms.items():
        if number[target] >= len(gpus) and source not in needs:
            inflow[number[target]][number[source]] = room
    inflow[-1] = {number[switch]: need for switch, need in needs.items()}
    residual, total = [dict(arcs) for arcs in inflow], sum(needs.values())
    # First ask each GPU for an equal part, so that most exits can start at a root.
    for most in (total // len(gpus), total):
        pull(
            residual, dict.fromkeys(range(len(gpus)), most), len(nodes), sum(residual[-1].values())
        )
    if residual[-1]:
        return None
    flow = [
        {node: used for node in arcs if (used := arcs[node] - left.get(node, 0)) > 0}
        for arcs, left in zip(inflow, residual, strict=True)
    ]
    exits: dict[Node, dict[Path, int]] = {switch: {} for switch in needs}
    while flow[-1]:
        path = [len(nodes)]
        while path[-1] >= len(gpus) and path.count(path[-1]) == 1:
            path.append(next(iter(flow[path[-1]])))
        # Flow round a loop brings nothing.
        path = path[path.index(path[-1]) :] if path[-1] >= len(gpus) else path
        amount = min(flow[target][source] for target, source in pairwise(path))
        for target, source in pairwise(path):
            reduce_arc(flow[target], source, amount)
        if path[-1] < len(gpus):
            exits[nodes[path[1]]][tuple(nodes[node] for node in path[:0:-1])] = amount
    return exits
