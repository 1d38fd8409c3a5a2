"""The trees of identical boxes, held as the patterns of one box."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from forestcoll._exact import add_up
from forestcoll._schedule import Forest, Path, Tree
from forestcoll._topology import Node


class Pattern(NamedTuple):
    """A tree in the first box's names: at home, from box to box, and within each other box."""

    share: Fraction
    home: Tree
    # Each is a way up to a core switch, and the way down from it.
    crossings: tuple[tuple[Path, Path], ...]
    spread: tuple[Path, ...]


@dataclass(frozen=True)
class Copies(Forest):
    """Each pattern, with each box as its home. `names` give the first box's nodes in every box.

    The box that is n after home gets the data from the one that is `feeders[n]` after home.
    `routes` stand in for the paths that they are filed under.
    """

    patterns: Sequence[Pattern]
    names: Sequence[Mapping[Node, Node]]
    feeders: Mapping[int, int]
    routes: Mapping[Path, Path] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names) * len(self.patterns)

    def tree(self, index: int) -> Tree:
        box, pattern = divmod(index, len(self.patterns))
        return self._tree(self.patterns[pattern], box, self.feeders)

    @cached_property
    def depth(self) -> int:
        chains: dict[int, dict[int, int]] = {0: {}}
        for box, feeder in self.feeders.items():
            chains[box] = chains[feeder] | {box: feeder}
        longest = max(chains.values(), key=len)
        return max(self._tree(pattern, 0, longest).depth for pattern in self.patterns)

    def flows(self, shards: Mapping[Node, Fraction]) -> dict[Path, Fraction]:
        return add_up(
            ([self.routes.get(path, path) for path in paths], share / len(shards))
            for paths, share in self.alike()
        )

    def alike(self) -> Iterator[tuple[list[Path], Fraction]]:
        """Yield a path of the first box with its twins, and how many roots' data each carries."""
        count = len(self.names)
        hops = Counter(box - feeder for box, feeder in self.feeders.items())
        parts: list[tuple[list[tuple[Path, Path, int]], Fraction]] = []
        for share, home, crossings, spread in self.patterns:
            parts.append(([(path, (), 0) for path in home.paths], share))
            parts.append(([(path, (), 0) for path in spread], share * (count - 1)))
            parts += [([(*way, far) for way in crossings], share * hops[far]) for far in hops]
        for (up, down, far), share in add_up(parts).items():
            yield [self._path(up, box, down, box + far) for box in range(count)], share

    def _tree(self, pattern: Pattern, home: int, feeders: Mapping[int, int]) -> Tree:
        paths = [self._path(path, home) for path in pattern.home.paths]
        for box, feeder in feeders.items():
            paths += [
                self._path(up, home + feeder, down, home + box) for up, down in pattern.crossings
            ]
            paths += [self._path(path, home + box) for path in pattern.spread]
        routed = tuple(map(self.routes.get, paths, paths))
        return Tree(self.names[home][pattern.home.root], pattern.share, routed)

    def _path(self, start: Path, box: int, end: Path = (), other: int = 0) -> Path:
        near, far = self.names[box % len(self.names)], self.names[other % len(self.names)]
        return (*map(near.__getitem__, start), *map(far.__getitem__, end))
