"""Tests that change places. One may need what another leaves behind, or be harmed by it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fastci_action.evidence.model import Case, Evidence, package_path
from fastci_action.select.model import Cause, Reason, Revision
from fastci_action.source.diff import displaced
from fastci_action.source.outline import Outline

ORDER = Cause("the order of tests", "the order of tests")
_MOVED = Reason("unsure", "it has changed places with another test", ORDER)


def moved_functions(revision: Revision, path: str) -> set[str]:
    if path not in revision.diffs:
        return set()
    outlines = (side.get(path) or Outline() for side in (revision.old, revision.new))
    return displaced(*([each.name for each in outline.functions.values()] for outline in outlines))


def reordered(
    cases: Sequence[Case], evidence: Evidence, changed: Mapping[str, set[str]]
) -> Iterator[tuple[str, Reason]]:
    """`cases` are in pytest's order now, and `changed` is as in `Impact`."""
    if package_path("pytest_randomly") in evidence.snapshot.resident:  # only the source's lasts
        for case in cases:
            if ".".join(_function(case).split("::")[1:]) in changed.get(case.path, ()):
                yield case.id, _MOVED
        return
    recorded = evidence.tests
    # One that pytest did not collect just now has no new place.
    now = [c for c in cases if c.id not in recorded or recorded[c.id].case is not c]
    before = [each.case for each in recorded.values()]
    renamed = _renamed(before, now)

    def place_of(case: Case) -> str:
        """Parameters that come from a set have another order in every run."""
        function, bracket, parameters = case.id.partition("[")
        return renamed.get(function, function) + (bracket + parameters) * (case.path in changed)

    moved = displaced(list(map(place_of, before)), list(map(place_of, now)))
    for case in now:
        if place_of(case) in moved:
            yield case.id, _MOVED

    remaining, lost = {_function(case) for case in cases}, ""
    for case in before:
        function, recording = _function(case), recorded[case.id]
        if renamed.get(function, function) not in remaining:
            if recording.writes_shared:
                lost = lost or case.id
        elif lost:
            yield case.id, Reason("unsure", f"it may need what {lost} left, which is gone", ORDER)


def _function(case: Case) -> str:
    return case.id.partition("[")[0]


def _renamed(before: Sequence[Case], now: Sequence[Case]) -> dict[str, str]:
    """A function that is gone is taken for a new one of its name, or else of its file."""
    old, new = (dict.fromkeys(map(_function, cases)) for cases in (before, now))
    went, came = [each for each in old if each not in new], [e for e in new if e not in old]
    renamed: dict[str, str] = {}
    for part in (-1, 0):
        candidates: dict[str, list[str]] = {}
        for function in came:
            candidates.setdefault(function.split("::")[part], []).append(function)
        counts = Counter(function.split("::")[part] for function in went)
        for function in went:
            key = function.split("::")[part]
            # Where more came than went, nothing tells which is which.
            if 0 < len(candidates.get(key, ())) <= counts[key]:
                renamed[function] = candidates[key].pop(0)
        taken = set(renamed.values())
        went, came = [e for e in went if e not in renamed], [e for e in came if e not in taken]
    return renamed
