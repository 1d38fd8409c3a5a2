"""Solves identical boxes by solving one, beside a single GPU that stands for all the others.

A tree has three parts: a *home* tree in its root's box, a *guest* tree by which the data spreads
in each other box, and an *exit* from home for each place where the guest tree comes in. Cuts of the
small problem are cuts of the whole, so trees that reach its optimum are optimal.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise

from forestcoll._copies import Copies
from forestcoll._exact import add_up
from forestcoll._forest import Problem
from forestcoll._joining import joined
from forestcoll._optimum import short_switches
from forestcoll._schedule import Bottleneck, Tree
from forestcoll._search import State
from forestcoll._symmetry import find_symmetry
from forestcoll._topology import Link, Node

_OTHERS = object()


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
    if not small.algbw or not home.algbw or short_switches(home.inflow, size):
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
    if not (patterns := joined(gpus, homes, guests, rooms)):
        return None
    names = [dict(zip(boxes[0] + core, box + core, strict=True)) for box in boxes]
    return Copies(patterns, names, dict.fromkeys(range(1, len(boxes)), 0)), cut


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
