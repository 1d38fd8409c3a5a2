"""Switches that copy data, and that add it up when the trees run backwards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from forestcoll._exact import add_up
from forestcoll._schedule import Flows, Forest, Path, Tree
from forestcoll._topology import Node


@dataclass(frozen=True)
class Multicast(Forest):
    """Out-trees in which all paths through such a switch share the way by which data first came.

    Paths still run from GPU to GPU, so a runtime without multicast can follow them. The given
    trees may also have paths that start or end at one of the switches.
    """

    trees: Sequence[Tree]
    switches: Collection[Node]

    def __len__(self) -> int:
        return len(self.trees)

    def tree(self, index: int) -> Tree:
        tree = self.trees[index]
        ways: dict[Node, Path] = {}
        paths = []
        for path in tree.paths:
            if known := [place for place, node in enumerate(path) if node in ways]:
                path = ways[path[known[-1]]] + path[known[-1] + 1 :]
            for place, node in enumerate(path):
                if node in self.switches:
                    ways.setdefault(node, path[: place + 1])
            if path[-1] not in self.switches:
                paths.append(path)
        return Tree(tree.root, tree.share, tuple(paths))

    def flows(self, shards: Mapping[Node, Fraction]) -> Flows:
        return add_up((self._unshared(tree), shards[tree.root] * tree.share) for tree in self)

    def _unshared(self, tree: Tree) -> Iterator[Path]:
        fed: set[Node] = set()
        for path in tree.paths:
            yield path[max((place for place, node in enumerate(path) if node in fed), default=0) :]
            fed.update(filter(self.switches.__contains__, path))
