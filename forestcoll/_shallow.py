"""Makes packed trees shallower, by exchanging a GPU's parents among the trees.

A GPU of a deep tree moves to a parent nearer the root. If that arc is full, a tree that uses it
moves to another parent, and so on, until one takes a free arc or the one that was given up. No arc
is ever overfilled, so throughput is kept. The deepest level is removed for as long as that works.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from forestcoll._flow import Inflow
from forestcoll._packing import Batch

# Steps of work for each arc of the packed trees and in all, and how the trees' number may grow.
_WORK_PER_ARC, _MOST_WORK = 20, 1_000_000
_GROWTH = 2


class _Shape(NamedTuple):
    # The root is its own parent, and comes first in `order`.
    parent: list[int]
    order: list[int]
    depth: list[int]
    height: list[int]

    @classmethod
    def of(cls, root: int, parent: list[int]) -> _Shape:
        children: list[list[int]] = [[] for _ in parent]
        for gpu, above in enumerate(parent):
            children[above].append(gpu)
        children[root].remove(root)
        order, depth, height = [root], [0] * len(parent), [0] * len(parent)
        for gpu in order:
            for child in children[gpu]:
                depth[child] = depth[gpu] + 1
                order.append(child)
        for gpu in order[:0:-1]:
            if height[gpu] >= height[parent[gpu]]:
                height[parent[gpu]] = height[gpu] + 1
        return cls(parent, order, depth, height)

    def is_under(self, gpu: int, top: int) -> bool:
        for _ in range(self.depth[gpu] - self.depth[top]):
            gpu = self.parent[gpu]
        return gpu == top


def flatten(batches: Sequence[Batch], inflow: Inflow) -> list[Batch]:
    forest = _Forest(batches, inflow)
    limit = max(max(shape.depth) for shape in forest.shapes) - 1
    while limit and forest.fit(limit):
        limit -= 1
        batches = [
            Batch(order[0], copies, [(parent[gpu], gpu) for gpu in order[1:]])
            for (parent, order, _, _), copies in zip(forest.shapes, forest.copies, strict=True)
        ]
    return list(batches)


class _Forest:
    def __init__(self, batches: Sequence[Batch], inflow: Inflow) -> None:
        self.copies = [batch.copies for batch in batches]
        self.shapes = []
        self._spare = [dict(arcs) for arcs in inflow]
        # For each GPU and parent, the trees that have that arc.
        self._users: list[dict[int, list[int]]] = [{at: [] for at in arcs} for arcs in inflow]
        for tree, (root, copies, arcs) in enumerate(batches):
            parent = [root] * len(inflow)
            for source, target in arcs:
                parent[target] = source
                self._spare[target][source] -= copies
                self._users[target][source].append(tree)
            self.shapes.append(_Shape.of(root, parent))
        self._work = min(_MOST_WORK, _WORK_PER_ARC * len(batches) * len(inflow))
        self._most_trees = len(batches) * _GROWTH

    def fit(self, limit: int) -> bool:
        """Try to bring every tree within the limit, first by moving only GPUs on its long paths."""
        moves_any = False
        while deep := [tree for tree, shape in enumerate(self.shapes) if max(shape.depth) > limit]:
            moved = False
            for tree in deep:
                for gpu in self.shapes[tree].order[1:]:
                    _, order, depth, height = self.shapes[tree]
                    if height[order[0]] <= limit:
                        break
                    if depth[gpu] > 1 and (moves_any or depth[gpu] + height[gpu] > limit):
                        if self._work < 0:
                            return False
                        moved |= self._raise(tree, gpu, limit)
            if moves_any and not moved:
                return False
            moves_any = not moved
        return True

    def _raise(self, tree: int, gpu: int, limit: int) -> bool:
        """Search breadth first for a chain of moves that gives the GPU a higher parent."""
        shapes, spare, copies = self.shapes, self._spare[gpu], self.copies
        given_up, depth = shapes[tree].parent[gpu], shapes[tree].depth
        queue = sorted(
            [new for new in spare if depth[new] < depth[given_up]], key=depth.__getitem__
        )
        taker = dict.fromkeys(queue, tree)
        self._work -= 8 + len(spare)
        for parent in queue:
            if spare[parent] or parent == given_up:
                return self._move(gpu, parent, taker, tree)
            users = self._users[gpu][parent]
            untaken = [new for new in spare if new not in taker]
            self._work -= len(spare) + len(users) * (4 + len(untaken))
            # Trees of equal copies exchange parents without dividing.
            users.sort(
                key=lambda other: (copies[other] < copies[tree], abs(copies[other] - copies[tree]))
            )
            for other in users:
                shape = shapes[other]
                below = max(limit - shape.height[gpu], shape.depth[gpu])
                for new in untaken:
                    if (
                        shape.depth[new] < below
                        and new not in taker
                        and not shape.is_under(new, gpu)
                    ):
                        taker[new] = other
                        queue.append(new)
        return False

    def _move(self, gpu: int, last: int, taker: dict[int, int], first: int) -> bool:
        """Make the chain's moves, for as many copies as it allows. The others become new trees."""
        shapes, spare, copies = self.shapes, self._spare[gpu], self.copies
        chain = [(taker[last], last)]
        while chain[-1][0] != first:
            freed = shapes[chain[-1][0]].parent[gpu]
            chain.append((taker[freed], freed))
        given_up = shapes[first].parent[gpu]
        amount = min(copies[tree] for tree, _ in chain)
        amount = amount if last == given_up else min(amount, spare[last])
        divided = [tree for tree, _ in chain if copies[tree] > amount]
        if len(shapes) + len(divided) > self._most_trees:
            return False
        for tree in divided:
            for child in shapes[tree].order[1:]:
                self._users[child][shapes[tree].parent[child]].append(len(shapes))
            shapes.append(shapes[tree])
            copies.append(copies[tree] - amount)
        for tree, new in chain:
            parent = list(shapes[tree].parent)
            self._users[gpu][parent[gpu]].remove(tree)
            self._users[gpu][new].append(tree)
            parent[gpu] = new
            shapes[tree], copies[tree] = _Shape.of(shapes[tree].order[0], parent), amount
            self._work -= 2 * len(parent)
        spare[last] -= amount
        spare[given_up] += amount
        return True
