"""Brings recorded edges forward to the files on disk, and joins them with new ones."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from fastci_action.evidence.arcs import ARCS, carried
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import FILE, FORMER, Actor, Evidence, Function, Use
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines


def add_earlier(
    footprints: Footprints,
    earlier: Evidence,
    diffs: Mapping[str, Diff],
    superseded: Container[Actor],
    reimported: Container[Actor] = (),
) -> None:
    """`superseded` are the actors whose new footprint, if they still have one, is whole.

    What the `reimported` did no longer counts for the floor on coverage. It still selects tests,
    since an import may take another way in a process that was not started again.
    """
    given_up: dict[Actor, list[tuple[str, Use]]] = defaultdict(list)
    for path, actor, use in _carried(earlier, diffs):
        if actor in reimported and use.how in ("ran-in-pytest", "branched"):
            continue
        if actor not in superseded:
            footprints.add_use(path, use)
        elif not path.startswith(ARCS):
            given_up[actor].append((path, use))

    # A test that filled a cache may have stopped, and those that relied on it were not run again.
    # Whichever of them fills it now was not seen to, so what the first one did is kept.
    known: dict[tuple[str, str], Lines] = defaultdict(int)
    for footprint in footprints.of.values():
        for key, lines in footprint.lines.items():
            known[key] |= lines
    for edges in given_up.values():
        if any(
            (path, use.how) not in known or use.lines & ~known[path, use.how] for path, use in edges
        ):
            for path, use in edges:
                footprints.add_use(path, Use(FORMER, use.how, use.lines))

    for path, calls in earlier.calls.items():
        for line, caller in calls:
            callee, caller_line = _line(diffs, path, line), _line(diffs, *caller)
            if callee is not None and caller_line is not None:
                footprints.calls[path].add((callee, Function(caller.path, caller_line)))
    footprints.resident |= earlier.snapshot.resident


def _carried(earlier: Evidence, diffs: Mapping[str, Diff]) -> Iterator[tuple[str, Actor, Use]]:
    """Each edge that still exists, with its actor as it was recorded."""
    for path, uses in earlier.uses.items():
        for use in uses:
            actor, lines, contexts = use.actor, use.lines, use.contexts
            if actor.kind == "import":
                line = _line(diffs, actor.name, actor.line)
                if line is None:
                    continue
                actor = actor._replace(line=line)
            if path.startswith(ARCS):
                contexts = tuple(carried(contexts, diffs.get(path.removeprefix(ARCS))))
            elif path in diffs and lines:
                lines = diffs[path].carry(lines)
                contexts = tuple((diffs[path].line_of(line) or 0, each) for line, each in contexts)
                if not lines:
                    continue
            yield path, use.actor, Use(actor, use.how, lines, contexts)


def _line(diffs: Mapping[str, Diff], path: str, line: int) -> int | None:
    return diffs[path].line_of(line) if path in diffs and line not in (0, FILE) else line
