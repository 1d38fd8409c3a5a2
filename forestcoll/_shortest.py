"""The shallowest trees that there can be: every GPU gets every shard by a shortest path.

Each GPU may then take a shard from any neighbour that is one hop nearer to its root, whatever the
other GPUs choose. That is one small transport problem per GPU. Rings, tori, hypercubes and healthy
boxes reach the optimum so; most irregular networks do not.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from forestcoll._flow import pull
from forestcoll._packing import Batch
from forestcoll._routes import portions
from forestcoll._search import State, bits


def shortest_path_trees(state: State) -> list[Batch] | None:
    onward = [sum(1 << target for target in arcs) for arcs in state.outflow]
    levels = {root: dict(_levels(onward, root)) for root, own in enumerate(state.supply) if own}
    # For each root and GPU, the copies that come from each parent.
    parents: dict[int, dict[int, dict[int, int]]] = {root: {} for root in levels}
    # The GPU with least room is the likeliest to fail.
    for gpu, room in sorted(enumerate(state.inflow), key=lambda each: sum(each[1].values())):
        neighbours = sum(1 << source for source in room)
        alike = defaultdict(list)
        for root, nearer in levels.items():
            if root != gpu:
                alike[nearer[gpu] & neighbours].append(root)
        needs = {mask: sum([state.supply[root] for root in alike[mask]]) for mask in alike}
        if (shares := _transport(needs, room)) is None:
            return None
        for roots, share in zip(alike.values(), shares, strict=True):
            for root in roots[1:]:
                taken = portions([share], state.supply[root])
                parents[root][gpu] = {parent: copies for copies, (parent,) in taken}
            parents[roots[0]][gpu] = share
    return [
        Batch(root, copies, list(zip(chosen, order, strict=True)))
        for root, order in levels.items()
        for copies, chosen in portions([parents[root][gpu] for gpu in order], state.supply[root])
    ]


def _levels(onward: list[int], root: int) -> Iterator[tuple[int, int]]:
    """Yield each other GPU, nearest first, with a mask of those that are one hop nearer."""
    level = reached = 1 << root
    following = onward[root]
    while following := following & ~reached:
        nearer, level = level, following
        reached |= level
        for gpu in bits(level):
            following |= onward[gpu]
            yield gpu, nearer


def _transport(needs: Mapping[int, int], room: dict[int, int]) -> list[dict[int, int]] | None:
    """Meet each need from the parents in its mask, within their room."""
    parents = list(room)
    place = {parent: index for index, parent in enumerate(parents)}
    sink = len(parents) + len(needs)
    residual: list[dict[int, int]] = [{} for _ in range(sink)]
    residual.append(dict(enumerate(room.values())))
    for node, (mask, need) in enumerate(needs.items(), len(parents)):
        for parent in bits(mask):
            residual[place[parent]][node] = need
    if pull(residual, dict(enumerate(needs.values(), len(parents))), sink, sum(needs.values())):
        return None
    return [{parents[at]: flow[at] for at in flow} for flow in residual[len(parents) : sink]]
