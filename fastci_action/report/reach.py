"""Which changed lines each test reaches: those that failures share, and those left unchecked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Actor
from fastci_action.plan import Plan
from fastci_action.report.model import Coverage, Entry, Reached, Suspect
from fastci_action.select.model import Cause
from fastci_action.source.lines import Lines, lines_of, numbers_in

Spot = tuple[str, int]  # a file and its line, which is 0 for all of it
LinesByFile = Mapping[str, Lines]
_FRAME = re.compile(r'(?<![\w.-])([\w.-]+\.py)(?::|", line )(\d{1,9})')


class Reach:
    def __init__(self, plan: Plan, footprints: Footprints) -> None:
        self._plan, self._footprints = plan, footprints
        causes = {reason.cause for each in plan.reasons.values() for reason in each}
        self._lines = {cause: self._line_of(cause) for cause in causes if cause}

    def reached(self, entries: Sequence[Entry], coverage: Coverage) -> tuple[Reached, ...]:
        selected = [entry for entry in entries if entry.decision == "run"]
        done = _union(self._of(entry.id) for entry in selected if entry.has_result)
        # What ran at import or in a fixture is booked to no test, and may have served them all.
        shared = _union(self._ran(actor) for actor in self._footprints.of if actor.kind != "test")
        stopped = {Actor("test", entry.id) for entry in selected if entry.needs_gpu}
        on_gpus = _union(map(self._ran, stopped))
        # Such a test stops part-way, so it may be the one for any line of the files that it ran.
        beyond = {
            path: lines_of(numbers)
            for path, numbers in coverage.uncovered.items()
            if stopped and self._has_run(stopped, path)
        }
        left = _union(
            [
                beyond,
                {path: lines & ~shared.get(path, 0) for path, lines in on_gpus.items()},
                *(self._selecting(entry.id) for entry in selected if not entry.has_result),
            ]
        )
        spots = dict.fromkeys(_spots(left), False) | dict.fromkeys(_spots(done), True)
        return tuple(Reached(_location(spot), spots[spot]) for spot in sorted(spots))

    def suspects(self, entries: Sequence[Entry]) -> dict[str, Suspect]:
        """For each new failure, the changed line that best tells it from the tests that pass."""
        failures = [entry for entry in entries if entry.is_new_failure and entry.blame != "flaky"]
        if not failures:
            return {}
        reached = {e.id: _union([self._of(e.id), self._in_frames(e)]) for e in failures}
        failing = _counted(reached.values())
        passing = _counted(self._of(entry.id) for entry in entries if entry.outcome == "passed")
        removals = {
            (cause.path, line) for cause, line in self._lines.items() if _is_removal(cause)
        } - set(_spots(self._plan.change.lines))

        headers = {(c.path, n) for c, n in self._lines.items() if c.edit and c.edit.is_header}

        def suspect(entry: Entry) -> Suspect:
            depths = _depths(entry)

            def weight(spot: Spot) -> tuple[float, int, int, bool]:
                share = failing[spot] / (failing[spot] + passing[spot])
                depth = depths.get((PurePosixPath(spot[0]).name, spot[1]), -1)
                return share, failing[spot], depth, spot not in headers

            spot = max(sorted(_spots(reached[entry.id])), key=weight)
            return Suspect(_location(spot), spot in removals)

        return {entry.id: suspect(entry) for entry in failures if any(reached[entry.id].values())}

    def _has_run(self, actors: set[Actor], path: str) -> bool:
        uses = self._plan.evidence.uses[path] if self._plan.evidence else ()
        return any(use.how == "ran" and use.actor in actors for use in uses) or any(
            path in self._footprints.of[actor].ran for actor in actors & self._footprints.of.keys()
        )

    def _of(self, test: str) -> LinesByFile:
        return _union([self._ran(Actor("test", test)), self._selecting(test)])

    def _in_frames(self, entry: Entry) -> LinesByFile:
        """A process that was killed has left no other trace."""
        frames, changed = _depths(entry), _spots(self._plan.change.lines)
        found = (spot for spot in changed if (PurePosixPath(spot[0]).name, spot[1]) in frames)
        return _union({path: 1 << line} for path, line in found)

    def _ran(self, actor: Actor) -> LinesByFile:
        footprint, changed = self._footprints.of.get(actor), self._plan.change.lines
        ran = footprint.ran if footprint else {}
        return {path: lines & changed[path] for path, lines in ran.items() if path in changed}

    def _selecting(self, test: str) -> LinesByFile:
        reasons = self._plan.reasons.get(test, ())
        causes = (each.cause for each in reasons if each.cause and each.kind != "unsure")
        return _union({cause.path: 1 << self._lines[cause]} for cause in causes)

    def _line_of(self, cause: Cause) -> int:
        """The first that changed, which need not be its statement's first."""
        if not cause.edit:
            return cause.line
        if _is_removal(cause):
            diff = self._plan.analysis.diffs.get(cause.path)
            after = cause.edit.old[-1].statement.lines.bit_length()
            lines = (*range(after, after + 5), *range(cause.line, 0, -1))
            return next(filter(None, map(diff.line_of, lines)), 0) if diff else 0
        lines_changed = cause.edit.place.statement.lines & self._plan.change.lines.get(
            cause.path, 0
        )
        return next(iter(numbers_in(lines_changed)), cause.line)


def _depths(entry: Entry) -> dict[Spot, int]:
    """Of the frames of its traceback and its ranks' stacks, by their files' names."""
    cohorts = [cohort for found in entry.diagnoses[:1] for cohort in reversed(found.cohorts)]
    text = "\n".join([entry.output, *(frame for cohort in cohorts for frame in cohort.stack)])
    return {(name, int(line)): depth for depth, (name, line) in enumerate(_FRAME.findall(text))}


def _is_removal(cause: Cause) -> bool:
    return bool(cause.edit and not cause.edit.new)


def _union(parts: Iterable[LinesByFile]) -> LinesByFile:
    whole: dict[str, Lines] = defaultdict(int)
    for part in parts:
        for path, lines in part.items():
            whole[path] |= lines
    return whole


def _spots(reached: LinesByFile) -> Iterator[Spot]:
    return ((path, line) for path, lines in reached.items() for line in numbers_in(lines))


def _counted(parts: Iterable[LinesByFile]) -> Counter[Spot]:
    counts = Counter[Spot]()
    for (path, lines), tests in Counter(each for part in parts for each in part.items()).items():
        counts.update(dict.fromkeys(_spots({path: lines}), tests))
    return counts


def _location(spot: Spot) -> str:
    return "{}:{}".format(*spot) if spot[1] else spot[0]
