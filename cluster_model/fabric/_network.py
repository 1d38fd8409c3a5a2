"""The graph as a router sees it: servers, their ways out, and the shortest paths between them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from forestcoll import Topology, TopologyError

Link = tuple[Hashable, Hashable]
Path = tuple[Hashable, ...]
_Adjacency = Mapping[Hashable, list[Hashable]]

# Enough for two dual-port NICs in different pods of 40-port switches.
_MOST_PATHS = 1600
_MOST_RELAYED_PATHS = 64


class Unreachable(TopologyError):
    """No path is left between two GPUs that have to communicate."""


class Ecmp(NamedTuple):
    """Hashes each connection onto a path. A NIC opens `connections` from each port to a peer."""

    seed: int = 0
    connections: int = 1


class Hop(NamedTuple):
    """From one GPU to another. Only the part between the head and the tail is left to routing."""

    head: Path
    tail: Path


class Network:
    """A node's server is its name up to the first dot. A switch in no GPU's server has None."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.rates = {link: float(rate) for link, rate in topology.links.items()}
        self.server: dict[Hashable, str | None] = {gpu: _prefix(gpu) for gpu in topology.compute}
        self.gpus, servers = set(self.server), set(self.server.values())
        for switch in topology.switches:
            self.server[switch] = _prefix(switch) if _prefix(switch) in servers else None
        self._outside = {switch for switch in topology.switches if self.server[switch] is None}
        self._onward: _Adjacency = defaultdict(list)
        self._backward: _Adjacency = defaultdict(list)
        for source, target in topology.links:
            self._onward[source].append(target)
            self._backward[target].append(source)
        self._paths: dict[Link, tuple[Path, ...]] = {}
        self._forced: dict[tuple[Hashable, bool], Path] = {}

    def nic_links(self, gpu: Hashable) -> list[Link]:
        """The cables of the GPU's nearest NICs or, where there is no network, all of its links."""
        exits = [(way[-2], way[-1]) for way in self._ways_out(gpu, self._onward)]
        return exits or [(gpu, far) for far in self._onward[gpu]]

    def between(self, source: Hashable, target: Hashable) -> Hop:
        if self.server[source] == self.server[target]:
            return Hop((source,), (target,))
        return Hop(self._only_way(source, True), self._only_way(target, False)[::-1])

    def along(self, path: Path) -> Hop:
        """Keep a schedule's choice of NICs, but not of their ports or of the switches between."""
        if self._outside.isdisjoint(path):
            return Hop(path, path[-1:])
        outside = [at for at, node in enumerate(path) if node in self._outside]
        first, last = outside[0], outside[-1]
        onto = self._only_leaf(path[first - 1], path[first], self._onward)
        off = self._only_leaf(path[last + 1], path[last], self._backward)
        return Hop(path[:first] + onto, off + path[last + 1 :])

    @cached_property
    def flat(self) -> Topology:
        """What NCCL sees: the servers, and one switch for all those that are wired together."""
        merged = self._merged
        if all(switch == top for switch, top in merged.items()):
            return self.topology
        links = (
            (merged.get(a, a), merged.get(b, b), rate)
            for (a, b), rate in self.topology.links.items()
            if a not in merged or b not in merged
        )
        switches = [each for each in self.topology.switches if merged.get(each, each) == each]
        return Topology(self.topology.compute, switches, links)

    def middles(self, hop: Hop) -> tuple[Path, ...]:
        """The paths that can join a hop's head to its tail."""
        ends = hop.head[-1], hop.tail[0]
        if ends not in self._paths:
            self._paths[ends] = tuple(self._search(*ends))
        if not self._paths[ends]:
            raise Unreachable(f"GPU {hop.tail[-1]!r} cannot be reached from GPU {hop.head[0]!r}")
        return self._paths[ends]

    def _search(self, source: Hashable, target: Hashable) -> list[Path]:
        """The shortest paths inside one server, or else through switches, or else any at all."""
        home, found = self.server[source], []
        if home is not None and home == self.server[target]:
            found = self._shortest(source, target, lambda node: self.server[node] == home)
        found = found or self._shortest(source, target, lambda node: node not in self.gpus)
        return found or self._shortest(source, target, lambda _: True, _MOST_RELAYED_PATHS)

    @cached_property
    def _merged(self) -> dict[Hashable, Hashable]:
        """For each switch of the network, the first of those that are wired together with it."""
        merged: dict[Hashable, Hashable] = {}
        for first in self.topology.switches:
            queue = [first]
            for node in queue:
                if node not in merged and node in self._outside:
                    merged[node] = first
                    queue += self._onward[node] + self._backward[node]
        return merged

    def _only_leaf(self, nic: Hashable, switch: Hashable, adjacent: _Adjacency) -> Path:
        """Empty if the NIC has several ports on that switch's network."""
        leaves = [far for far in adjacent[nic] if self._merged.get(far) == self._merged[switch]]
        return (leaves[0],) if len(leaves) == 1 else ()

    def _ways_out(self, gpu: Hashable, adjacent: _Adjacency) -> list[Path]:
        ways: list[Path] = [(gpu,)]
        seen = set()
        while ways:
            seen |= {way[-1] for way in ways}
            ways = [(*way, far) for way in ways for far in adjacent[way[-1]] if far not in seen]
            if out := [way for way in ways if self.server[way[-1]] != self.server[gpu]]:
                return out
        return []

    def _only_way(self, gpu: Hashable, outward: bool) -> Path:
        """The switches that all the GPU's ways out share. GPUs that end at one leaf share paths."""
        if (gpu, outward) not in self._forced:

            def is_shared(nodes: Path) -> bool:
                ours = self.server[nodes[0]] in (None, self.server[gpu])
                return ours and nodes[0] not in self.gpus and len(set(nodes)) == 1

            ways = self._ways_out(gpu, self._onward if outward else self._backward)
            steps = takewhile(is_shared, zip(*(way[1:] for way in ways), strict=True))
            self._forced[gpu, outward] = (gpu, *(nodes[0] for nodes in steps))
        return self._forced[gpu, outward]

    def _shortest(
        self,
        source: Hashable,
        target: Hashable,
        forwards: Callable[[Hashable], bool],
        most: int = _MOST_PATHS,
    ) -> list[Path]:
        """Search from both ends, so that two leaves of one pod never visit the rest."""
        ahead, behind = [{source}], [{target}]
        while not (middle := ahead[-1] & behind[-1]):
            from_source = len(ahead[-1]) <= len(behind[-1])
            layers, adjacent = (ahead, self._onward) if from_source else (behind, self._backward)
            found = {far for node in layers[-1] for far in adjacent[node]}.difference(*layers)
            layers.append({node for node in found if forwards(node) or node in (source, target)})
            if not layers[-1]:
                return []
        # Keep only the nodes that lead to the middle.
        useful = [middle]
        for layer in ahead[-2::-1]:
            useful.insert(0, {n for n in layer if not useful[0].isdisjoint(self._onward[n])})
        paths: list[Path] = [(source,)]
        for layer in useful[1:] + behind[-2::-1]:
            paths = [
                (*path, far) for path in paths for far in self._onward[path[-1]] if far in layer
            ]
            if len(paths) > most:
                paths = [paths[index * len(paths) // most] for index in range(most)]
        return paths


def _prefix(node: Hashable) -> str:
    return str(node).partition(".")[0]
