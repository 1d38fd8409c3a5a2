"""The physical paths behind each logical arc, recovered by replaying the splits."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from forestcoll._flow import Arc, Inflow, Key, reduce_arc
from forestcoll._schedule import Path
from forestcoll._switches import Split
from forestcoll._topology import Node


class Routes:
    """For each arc, the paths that make it up. Their room adds up to the arc's at least."""

    def __init__(self, nodes: Sequence[Node], inflow: Inflow, splits: Sequence[Split]) -> None:
        self._room: dict[Arc, dict[Path, int]] = {
            (source, target): {(nodes[source], nodes[target]): room}
            for target, arcs in enumerate(inflow)
            for source, room in arcs.items()
        }
        logical = {(stops[0], stops[-1]) for stops, _ in splits}
        for stops, total in splits:
            room = self._room.setdefault((stops[0], stops[-1]), {})
            if logical.isdisjoint(pairwise(stops)):
                # Each arc is one link, whose room no later split has to look up.
                paths = [(total, tuple([nodes[stop] for stop in stops]))]
            else:
                paths = [(part, _joined(each)) for part, each in self.take(pairwise(stops), total)]
            for amount, path in paths:
                room[path] = room.get(path, 0) + amount

    def take(self, arcs: Iterable[Arc], amount: int) -> Iterator[tuple[int, tuple[Path, ...]]]:
        """Take `amount` from each of some distinct arcs, in portions that have one path per arc."""
        return portions([self._room[arc] for arc in arcs], amount)


def portions(rooms: Sequence[dict[Key, int]], amount: int) -> Iterator[tuple[int, tuple[Key, ...]]]:
    """Take `amount` from each of `rooms`, in portions that have one key of each."""
    while amount:
        keys = tuple([next(iter(room)) for room in rooms])
        portion = min([amount, *map(dict.__getitem__, rooms, keys)])
        for room, key in zip(rooms, keys, strict=True):
            reduce_arc(room, key, portion)
        amount -= portion
        yield portion, keys


def _joined(pieces: Sequence[Path]) -> Path:
    """Chain the pieces, cutting out any loop where they visit a switch twice."""
    path = list(pieces[0])
    for piece in pieces[1:]:
        for node in piece[1:]:
            if node in path:
                del path[path.index(node) :]
            path.append(node)
    return tuple(path)
