"""Compares a test's training with the base's: which faults are new, and what has changed."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property

import cluster_model
from cluster_model import Finding
from fastci_action.compare import costs
from fastci_action.compare.drift import drift
from fastci_action.compare.matching import Pair, paired
from fastci_action.compare.model import Comparison, Point
from fastci_action.compare.numerics import compare_numerics
from fastci_action.evidence.model import Calibration, Recording
from fastci_action.evidence.training import Change, Known, Line, Step, Training
from fastci_action.execute.observation import Observation
from fastci_action.execute.results import Result


class Base:
    """What was recorded of every test. `changed` are the pull request's files."""

    def __init__(
        self,
        recordings: Mapping[str, Recording],
        calibrations: Mapping[str, Calibration],
        changed: Container[str],
    ) -> None:
        self._recordings, self._calibrations, self._changed = recordings, calibrations, changed

    def compare(self, result: Result, is_reduced: bool) -> Comparison:
        head, recording = result.activity.observation, self._recordings.get(result.test.id)
        kept = self._calibrations[result.test.id] if is_reduced else recording
        base = Training.unpacked(kept.training) if kept else None
        new, known = self._sort_faults(head, base)
        if not base or not recording or recording.outcome != "passed" or head.problem:
            return Comparison(tuple(f.diagnosis for f in new), tuple(f.diagnosis for f in known))

        def is_accepted(kind: str, location: str | None) -> bool:
            by_marker = not head.accepted.isdisjoint({"*", kind})
            return by_marker or cluster_model.is_accepted_at(head.root, location, kind)

        by_place = paired(base, head)
        pairs = list(by_place.values())
        faults = [each.diagnosis for each in new]
        if (found := drift(base, by_place)) and not is_accepted("drift", found.location):
            faults.append(found)
        numerics, difference = compare_numerics(pairs)
        if difference and any(each.inherits for each in (*recording.draws, *result.test.draws)):
            numerics, difference = "unseeded", None
        changes = [*filter(None, [difference])]
        if result.test.outcome == "passed":
            is_in_pytest = not recording.processes
            peak, set_up = result.test.peak_gpu_bytes, self._set_up_bytes(recording)
            changes += costs.traffic(base, head, pairs, _Lines(self) if is_in_pytest else ())
            changes += costs.memory(base, head, pairs, peak, set_up)
            changes += costs.host_waits(head, pairs)
        return Comparison(
            tuple(faults),
            tuple(each.diagnosis for each in known),
            tuple(each for each in changes if not is_accepted(each.kind, each.location)),
            numerics,
            tuple(_curve(pairs[0])) if pairs else (),
        )

    @cached_property
    def everything(self) -> list[Training]:
        unpacked = (Training.unpacked(each.training) for each in self._recordings.values())
        return list(filter(None, unpacked))

    def _sort_faults(
        self, head: Observation, base: Training | None
    ) -> tuple[list[Finding], list[Finding]]:
        """The new ones, and those that the base has."""
        ours = list(zip(head.findings, head.whole.faults, strict=True)) if head.findings else []
        gone = (
            [each for each in base.faults if not any(_is(each, o) for _, o in ours)] if base else []
        )
        new, known = list[Finding](), list[Finding]()
        for finding, fault in ours:
            # Its line may have been edited.
            moved = next((each for each in gone if _is(each, fault, by_file=True)), None)
            if base and any(_is(each, fault) for each in base.faults):
                is_new = False
            elif moved:
                is_new = False
                gone.remove(moved)
            elif any(_is(each, fault) for other in self.everything for each in other.faults):
                is_new = False
            else:
                is_new = bool(base) or (not finding.needs_base and self._is_in_change(finding))
            if is_new or not finding.needs_base:
                (new if is_new else known).append(finding)
        return new, known

    def _is_in_change(self, finding: Finding) -> bool:
        frames = finding.diagnosis.location or "", *finding.diagnosis.cohorts[0].stack
        return any(each.partition(" in ")[0].rpartition(":")[0] in self._changed for each in frames)

    def _set_up_bytes(self, recording: Recording) -> int:
        """The peak of the first test that used each of its wider fixtures, which set it up."""
        fixtures = (actor for actor in recording.shared if actor.kind == "fixture")
        firsts = {
            next(r.case.id for r in self._recordings.values() if f in r.shared) for f in fixtures
        }
        return sum(self._recordings[test].peak_gpu_bytes for test in firsts - {recording.case.id})


class _Lines:
    """Those at which some test of the base communicates. They are looked up only if need be."""

    def __init__(self, base: Base) -> None:
        self._base = base

    def __contains__(self, line: object) -> bool:
        return any(line in each.traffic for each in self._base.everything)


def _is(base: Known, head: Known, by_file: bool = False) -> bool:
    def place(line: Line) -> str:
        return line.rpartition(":")[0] if by_file else line.rpartition(":")[2]

    is_there = place(base.line) == place(head.line)
    return base.kind == head.kind and is_there and base.extent >= head.extent


def _curve(pair: Pair) -> Iterator[Point]:
    sides = [{step.number: step for step in job.steps} for job in (pair.base, pair.head)]
    for number in sorted({*sides[0], *sides[1]}):
        was, now = (_figures(side, number) for side in sides)
        yield Point(number, *zip(was, now, strict=True))


def _figures(steps: Mapping[int, Step], number: int) -> Sequence[float | None]:
    if not (step := steps.get(number)):
        return None, None, None
    norm = Change.unpacked(step.total).gradient.norm
    return step.loss, norm if math.isfinite(norm) else None, step.memory
