"""Tree packing: as many spanning out-trees at each GPU as it has supply, in batches of copies.

By Edmonds' branching theorem they exist exactly when the state is feasible. A tree's first entry
into a cut is free, because it also takes one from the supply outside. Every entry into a cut that
the tree already touches costs one slack per copy. Lovász's proof of the theorem shows that in a
feasible state, a partial tree for which every cut can pay can always take one more arc.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from forestcoll._flow import Arc, Residual
from forestcoll._search import State, bits, search


class Batch(NamedTuple):
    root: int
    copies: int
    # Parents come before their children.
    arcs: list[Arc]


def pack_trees(state: State) -> list[Batch]:
    return search(state, _guess_batches, lambda state: not any(state.supply), rehearse=_rehearse)[0]


def _roots(state: State) -> list[int]:
    supply = state.supply
    return sorted((gpu for gpu, own in enumerate(supply) if own), key=lambda gpu: -supply[gpu])


def _guess_batches(state: State) -> Iterator[Batch]:
    while roots := _roots(state):
        for root in roots:
            arcs, cost = _grow_tree(state, root)
            if len(arcs) < len(state.supply) - 1:
                return
            copies = min(
                state.supply[root],
                *[state.outflow[parent][child] for parent, child in arcs],
                *[state.slack[cut] // entries for cut, entries in cost.items()],
            )
            state.supply[root] -= copies
            for parent, child in arcs:
                state.add(parent, child, -copies)
            for cut, entries in cost.items():
                state.slack[cut] -= entries * copies
            yield Batch(root, copies, arcs)


def _rehearse(state: State) -> None:
    """Grow the next tree with each arc proved by a flow, and learn the cuts that refuse an arc.

    The next guess then makes the same choices, so at least one copy of its tree is feasible.
    """
    root = _roots(state)[0]
    residual = Residual(state.inflow, [own - (gpu == root) for gpu, own in enumerate(state.supply)])
    spent: list[frozenset[int]] = []

    def admits(parent: int, child: int) -> bool:
        if any(child in cut and parent not in cut for cut in spent):
            return False
        if cut := residual.remove_unit(parent, child):
            spent.append(cut)
        return cut is None

    arcs, _ = _grow_tree(state, root, admits)
    assert len(arcs) == len(state.supply) - 1, "a tree is stuck in a feasible state"
    state.learn(spent)


def _grow_tree(
    state: State, root: int, admits: Callable[[int, int], bool] | None = None
) -> tuple[list[Arc], Counter[int]]:
    """Grow as far as the known cuts can pay; return the arcs, and the cost to each cut per copy.

    Growing a level at a time keeps the tree shallow. Taking a level's widest arcs first drains the
    graph evenly, which gives more copies of each tree and fewer wrong guesses.
    """
    inside, slack, outflow = state.membership, state.slack, state.outflow
    spent = sum(1 << cut for cut, left in enumerate(slack) if not left)
    touched = inside[root]
    unreached = set(range(len(state.supply))) - {root}
    arcs: list[Arc] = []
    cost: Counter[int] = Counter()
    level = [root]
    while level and unreached:
        offers = [
            (outflow[parent][child], parent, child)
            for parent in level
            for child in outflow[parent].keys() & unreached
        ]
        level = []
        for _, parent, child in sorted(offers, key=itemgetter(0), reverse=True):
            if child not in unreached:
                continue
            paying = inside[child] & ~inside[parent] & touched
            if paying & spent or (admits and not admits(parent, child)):
                continue
            for cut in bits(paying) if paying else ():
                cost[cut] += 1
                if cost[cut] == slack[cut]:
                    spent |= 1 << cut
            touched |= inside[child]
            unreached.remove(child)
            arcs.append((parent, child))
            level.append(child)
    return arcs, cost
