"""Tests that run on simulated GPUs and pass without them too, where they take other branches."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from operator import or_

from msgspec import structs

from fastci_action.evidence.footprints import Footprint, Footprints
from fastci_action.evidence.model import Actor, Case, Evidence, Recording
from fastci_action.execute import needs_gpu
from fastci_action.execute.event_log import Result
from fastci_action.execute.runner import Runner
from fastci_action.project.context import NAMES_GPUS
from fastci_action.select import Impact, Reason
from fastci_action.source.diff import Diff, Edit
from fastci_action.source.lines import Lines, lines_of
from fastci_action.source.roles import is_test_code

# A line that may go another way without a GPU, although it runs either way.
_ASKS = re.compile(
    rb"is_available|device_count|^(?=.*\b(if|elif|or|and)\b).*(cuda|gpu)", re.IGNORECASE
)
_OF_DEVICES = re.compile(r"cuda|gpu|cpu|nccl|gloo|accelerator|is_available|device_count", re.I)


def lines_matching(pattern: re.Pattern[bytes], source: bytes) -> Lines:
    numbered = enumerate(source.splitlines(), 1)
    return lines_of(n for n, line in numbered if pattern.search(line.partition(b"#")[0]))


def to_try(runner: Runner, cases: Iterable[Case], sources: Mapping[str, bytes]) -> list[Case]:
    """Of the tests that have just passed on simulated GPUs, those that may have noticed them."""
    naming = cache(lambda path: lines_matching(NAMES_GPUS, sources.get(path, b"")))
    asking = cache(lambda path: lines_matching(_ASKS, sources.get(path, b"")))
    footprints = runner.footprints.of
    modules = {
        actor.name
        for actor, each in footprints.items()
        if actor.kind in ("import", "session")
        and any(lines & asking(path) for path, lines in each.ran.items())
    }
    is_for_all = any(not is_test_code(path) or "test_" not in path for path in modules)

    def may_notice(case: Case) -> bool:
        result = runner.results.get(case.id)
        if not result or result.outcome != "passed" or not result.simulated:
            return False
        actors = (each for each in (Actor("test", case.id), *result.test.fixtures))
        ran = (
            item for each in actors if each in footprints for item in footprints[each].ran.items()
        )
        has_asked = any(lines & (naming(path) | asking(path)) for path, lines in ran)
        return bool(is_for_all or case.path in modules or result.activity.gpus or has_asked)

    return list(filter(may_notice, cases))


def add_evidence(
    footprints: Footprints, on_cpu: Footprints, failed: Iterable[str], sources: Mapping[str, bytes]
) -> None:
    """What only the run without GPUs did. It selects tests, and is no part of their coverage."""
    asking = cache(lambda path: lines_matching(_ASKS, sources.get(path, b"")))
    left_out = {Actor("test", test) for test in failed}
    for actor, other in on_cpu.of.items():
        own: Footprint = footprints.of[actor]
        if actor in left_out:
            continue
        own.add_arcs_on_cpu(other)
        for (path, how), lines in other.lines.items():
            if how == "ran-in-pytest":
                continue
            if how != "ran" or actor.kind == "import":
                differing = lines & ~own.lines[path, how]
                own.lines[path, how] |= lines
            else:
                differing = lines & ~own.lines.get((path, how), 0)
            if how == "ran" and (differing := differing | (lines & asking(path))):
                own.lines[path, "ran-on-cpu"] |= differing
                if actor.kind == "import":  # so that it can be found by the module
                    own.lines[actor.name, "ran-on-cpu"] |= 1 << actor.line & ~1
    for path, calls in on_cpu.calls.items():
        footprints.calls[path] |= calls


def to_repeat(
    selected: dict[str, list[Reason]], impact: Impact, evidence: Evidence, cases: Sequence[Case]
) -> set[str]:
    """The selected tests that may meet the change in another way without GPUs."""
    able = {
        c.id: known for c in cases if (known := evidence.tests.get(c.id)) and known.passes_on_cpu
    }
    if not able:
        return set()
    on_import = [
        (path, cause)
        for path, cause in impact.imports_at_risk.items()
        if (cause.edit and _names_devices(cause.edit))
        or any(use.how == "ran-on-cpu" and use.actor.name == path for use in evidence.uses[path])
    ]
    on_import = [each for each in on_import if not is_test_code(each[0]) or "conftest" in each[0]]
    if on_import and able.keys().isdisjoint(selected):
        path, cause = on_import[0]
        cheapest = min(able, key=lambda test: able[test].seconds)
        selected[cheapest] = [
            Reason("depends", f"shows whether {path} imports without GPUs", cause)
        ]

    @cache
    def taking_other_ways() -> set[Actor]:
        tests = able.keys() & selected
        actors = {each for test in tests for each in (Actor("test", test), *able[test].shared)}
        paths = evidence.files_used_by(actors)
        return {
            use.actor for path in paths for use in evidence.uses[path] if use.how == "ran-on-cpu"
        }

    def differs(test: str, recording: Recording, reason: Reason) -> bool:
        edit = reason.cause.edit if reason.cause else None
        if edit and _names_devices(edit):
            return True
        has_sides = edit and any(each.has_sides for each in edit.new_statements)
        if not reason.cause or not edit or reason.kind != "runs" or has_sides:
            actors = Actor("test", test), *recording.shared
            return bool(on_import) or not taking_other_ways().isdisjoint(actors)
        lines = reduce(or_, (each.statement.lines for each in edit.witnesses), 0)
        uses = evidence.uses[reason.cause.path]
        return any(u.how == "ran-on-cpu" and u.actor.name == test and u.lines & lines for u in uses)

    return {
        test
        for test, recording in able.items()
        if any(differs(test, recording, reason) for reason in selected.get(test, ()))
    }


def not_run(diffs: Mapping[str, Diff], footprints: Footprints) -> dict[str, Lines]:
    """The new statements that no test has run, of edits that name a device."""
    found: dict[str, Lines] = {}
    for path in (path for path in diffs if not is_test_code(path)):
        ran = reduce(or_, (each.lines.get((path, "ran"), 0) for each in footprints.of.values()), 0)
        edits = filter(_names_devices, diffs[path].edits)
        statements = (each for edit in edits for each in edit.new_statements)
        unrun = (s.header_lines for s in statements if s.kind != "silent" and not s.lines & ran)
        if lines := reduce(or_, unrun, 0):
            found[path] = lines
    return found


def is_owed_to(lines: Mapping[str, Lines], failure: Result, footprint: Footprint) -> bool:
    """A new test may be for GPUs alone. Its failure without them counts if it met these lines."""
    has_met = any(lines[path] & ran for path, ran in footprint.ran.items() if path in lines)
    return has_met and not needs_gpu.found_no_gpu(failure.test.output)


def is_a_loss(failure: Result, recordings: Mapping[str, Recording]) -> bool:
    """A test may come to need a GPU in a suite whose other tests take one for granted."""
    is_for_gpus = any(each.fails_on_cpu for each in recordings.values())
    return not (is_for_gpus and needs_gpu.found_no_gpu(failure.test.output))


def told(failure: Result) -> Result:
    """So that nobody looks for it on a GPU."""
    message = f"{failure.test.message}\nIt fails only without a GPU."
    return replace(failure, test=structs.replace(failure.test, message=message))


def _names_devices(edit: Edit) -> bool:
    statements = (*edit.new_statements, *(place.statement for place in edit.old))
    return any(_OF_DEVICES.search(" ".join(each.names + each.attributes)) for each in statements)
