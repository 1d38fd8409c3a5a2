"""Steps from one line to the next, which are kept where the project has a floor on its branches.

An arc that leaves a function ends at minus its first line, and one that leaves a module at 0.
"""

from collections.abc import Iterable

from fastci_action.source.diff import Diff
from fastci_action.source.lines import numbers_in

Arc = tuple[int, int]
ARCS = "<arcs> "


def arcs_path(path: str) -> str:
    """They have a path of their own in the graph, so that selection never reads them."""
    return ARCS + path


def carried(arcs: Iterable[Arc], diff: Diff | None) -> set[Arc]:
    """Where they are now. A line that was split into several statements ran through all."""
    if not diff:
        return set(arcs)
    found: set[Arc] = set()
    for start, end in arcs:
        starts = numbers_in(diff.carry(1 << start))
        moved = diff.line_of(abs(end)) if end else 0
        ends = [] if moved is None else [-moved if end < 0 else moved]
        found.update((a, b) for a in starts for b in (*starts[1:], *ends) if a != b)
    return found
