"""Smaller workloads: which to try, which prove the same as full size, and when to use them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from zlib import crc32

from fastci_action.evidence.model import Calibration, Evidence, Recording, Workload
from fastci_action.select import Reason, Revision
from fastci_action.source.diff import Edit
from fastci_action.source.lines import Lines

Values = Collection[tuple[str, int]]  # "path function variable", and a hash of it in one call

_COUNT = re.compile("(steps|epochs|iters?|iterations|trials)$")
_COUNTER = re.compile("(^|_)(steps?|epochs?|iter|iterations?|warmup|milestones?)(_|$)")
_LAYERS = re.compile("(layers?|depth)$")
_LIMIT = re.compile("^(.*_)?max_|vocab|num_tokens")  # data of an unnamed size must fit below it
_SMALLEST = 2  # at 1, broadcasting hides a wrong shape and a loop has no second turn
_WORTH_REDUCING_SECONDS = 0.5
_LEAST_SPEED_UP = 1.25
_ABOUT_SIZE = {"shape", "size", "numel", "nelement", "nbytes", "len", "max", "min"}


def is_worth_reducing(recording: Recording) -> bool:
    is_complete = recording.outcome == "passed" and not recording.blind_spot
    return is_complete and recording.seconds >= _WORTH_REDUCING_SECONDS


def trials(knobs: Mapping[str, int]) -> list[Workload]:
    """The smallest first. An assertion may pin the number of steps or the shapes, but not both."""
    counts = {name: full for name, full in knobs.items() if _COUNT.search(name)}
    sizes = {name: full for name, full in knobs.items() if name not in counts}
    unlimiting = {name: full for name, full in knobs.items() if not _LIMIT.search(name)}
    layers = {name: full for name, full in knobs.items() if _LAYERS.search(name)}
    found: list[Workload] = []
    for some, times in *((k, 3) for k in (knobs, unlimiting, counts, sizes, layers)), (knobs, 1):
        if (workload := _halved(some, times)) and workload not in found:
            found.append(workload)
    return found


def _halved(knobs: Mapping[str, int], times: int) -> Workload:
    """Halving keeps a size divisible by its heads and by the world size."""
    workload = {}
    for name, full in knobs.items():
        small = full
        for _ in range(times):
            if (small % 2 == 0 or _COUNT.search(name)) and small // 2 >= _SMALLEST:
                small //= 2
        if small < full:
            workload[name] = full, small
    return workload


def is_faster(full: Recording, small: Recording) -> bool:
    return small.seconds * _LEAST_SPEED_UP <= full.seconds


def proves_the_same(
    full: Recording,
    small: Recording,
    full_lines: Mapping[str, Lines],
    small_lines: Mapping[str, Lines],
) -> bool:
    """Run alone, the small one may also fill caches that were warm, so more lines are fine."""
    return (
        small.outcome == "passed"
        and small.simulated == full.simulated
        and small.pattern == full.pattern
        and is_faster(full, small)
        and not any(lines & ~small_lines.get(path, 0) for path, lines in full_lines.items())
    )


def reduce_workloads(
    selected: Mapping[str, Sequence[Reason]], evidence: Evidence, revision: Revision
) -> dict[str, Workload]:
    """The calibrated workloads that this change gives no cause to distrust."""
    all_edits = [edit for diff in revision.diffs.values() for edit in diff.edits]
    workloads = {}
    for test in selected.keys() & evidence.calibrations.keys():
        reasons, own_file = selected[test], evidence.tests[test].case.path
        causes = [reason.cause for reason in reasons if reason.kind in ("runs", "depends")]
        edits = [cause.edit for cause in causes if cause and cause.edit and cause.path != own_file]
        # A name that several edits reach is followed once, so its cause speaks for them all.
        is_indirect = any(reason.kind == "depends" for reason in reasons)
        calibration = evidence.calibrations[test]
        is_by_edits = len(edits) == len(reasons)
        if calibration.workload and is_by_edits and _is_comparable(calibration, reasons):
            workload = _untouched(calibration, all_edits if is_indirect else edits)
            if workload == calibration.workload:  # the base's values are known at no other size
                workloads[test] = workload
    return workloads


def steady_values(first: Values, second: Values) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """What two runs at one size agree on, by function; and the functions where they do not.

    A plain number that differs and is not returned is taken for a time or a port.
    """
    one, other = _by_variable(first), _by_variable(second)
    steady: dict[str, tuple[int, ...]] = {}
    unsteady = set()
    for subject in sorted(one.keys() & other.keys()):
        function, _, variable = subject.rpartition(" ")
        if one[subject] == other[subject]:
            steady[function] = (*steady.get(function, ()), one[subject])
        elif not variable.startswith("#"):
            unsteady.add(function)
    return steady, sorted(unsteady)


def gave_the_same(calibration: Calibration, values: Values, reasons: Sequence[Reason]) -> bool:
    """Whether a smaller run ended each function with the base's values, under whatever names."""
    now = defaultdict(set)
    for subject, value in _by_variable(values).items():
        now[subject.rpartition(" ")[0]].add(value)
    changed = set(map(_function_of, reasons))
    compared = calibration.values.keys() & (now.keys() | changed)
    return bool(compared) and all(now[f].issuperset(calibration.values[f]) for f in compared)


def _by_variable(values: Values) -> dict[str, int]:
    """One hash for all of a variable's calls, in all processes."""
    found: dict[str, int] = {}
    for subject, value in sorted(values):
        found[subject] = crc32(b"%d" % value, found.get(subject, 0))
    return found


def _function_of(reason: Reason) -> str:
    """As values are keyed. Empty unless the test runs a changed statement of a function."""
    cause = reason.cause
    function = cause.edit.place.function if cause and cause.edit and reason.kind == "runs" else None
    return f"{cause.path} {function.name}" if cause and function else ""


def _is_comparable(calibration: Calibration, reasons: Sequence[Reason]) -> bool:
    """A change that acts elsewhere than in a function with known values can show in any."""
    changed = set(map(_function_of, reasons))
    if changed <= calibration.values.keys():
        return changed.isdisjoint(calibration.unsteady)
    return bool(calibration.values) and not calibration.unsteady


def _untouched(calibration: Calibration, edits: Sequence[Edit]) -> Workload:
    """The knobs that the edits do not name, unless they are about sizes at all."""
    statements = [each for edit in edits for each in edit.new_statements]
    for edit in (edit for edit in edits if not edit.is_header):
        statements += (each for old in edit.old for each in old.statement.walk())
    words = {
        word.lower().strip("_") for each in statements for word in each.names + each.attributes
    }
    counts = any(
        _COUNTER.search(word) and (word != "step" or word in each.names)  # not `optimizer.step()`
        for each in statements
        for word in each.names + each.attributes
    )
    if counts or words & _ABOUT_SIZE or any(each.has_limit for each in statements):
        return {}
    return {
        name: sizes
        for name, sizes in calibration.workload.items()
        if words.isdisjoint([name, *calibration.aliases.get(name, ())])
    }
