"""Joins the trees within a box to those by which data arrives from other boxes."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from forestcoll._copies import Pattern
from forestcoll._exact import in_integers
from forestcoll._flow import pull, reduce_arc
from forestcoll._schedule import Path, Tree, hops_to
from forestcoll._topology import Link, Node


class _Draft(NamedTuple):
    weight: int
    # The guest tree's paths from the core, tallest first, and its others.
    entries: Sequence[Path]
    spread: tuple[Path, ...]
    home: int = -1
    exits: tuple[Path, ...] = ()


def joined(
    gpus: Sequence[Node],
    homes: Sequence[Tree],
    guests: Sequence[Tree],
    rooms: Mapping[Link, Fraction],
) -> list[Pattern] | None:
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
        Pattern(
            Fraction(weight * len(gpus), scale),
            homes[home],
            tuple((up, down[1:]) for up, down in zip(ups, entries, strict=True)),
            spread,
        )
        for weight, entries, spread, home, ups in sorted(drafts, key=lambda draft: draft.home)
    ]


def _draft(guest: Tree, weight: int) -> _Draft:
    heights = hops_to(guest.backwards().paths)
    entries = [path[1:] for path in guest.paths if path[0] is guest.root]
    entries.sort(key=lambda path: -heights.get(path[-1], 0))
    return _Draft(weight, entries, tuple(path for path in guest.paths if path[0] is not guest.root))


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
