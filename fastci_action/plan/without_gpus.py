"""Which of the tests that run on simulated GPUs must run without them too."""

import re
from collections.abc import Sequence
from functools import cache, reduce
from operator import or_

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import Actor, Case, Evidence, Recording
from fastci_action.select import Impact, Reason
from fastci_action.source.diff import Edit
from fastci_action.source.roles import is_test_code

_OF_DEVICES = re.compile(r"cuda|gpu|cpu|nccl|gloo|accelerator|is_available|device_count", re.I)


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
        if (cause.edit and names_devices(cause.edit))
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

    is_about_devices = cache(names_devices)  # a table may have thousands of entries

    def differs(test: str, recording: Recording, reason: Reason) -> bool:
        edit = reason.cause.edit if reason.cause else None
        if edit and is_about_devices(edit):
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


def is_repeat_expected(analysis: ChangeAnalysis) -> bool:
    """Of the recorded tests, before collection."""
    evidence, impact = analysis.evidence, analysis.impact
    cases = [each.case for each in analysis.recordings.values()]
    return bool(evidence and to_repeat(dict(impact.reasons), impact, evidence, cases))


def names_devices(edit: Edit) -> bool:
    statements = (*edit.new_statements, *(place.statement for place in edit.old))
    return any(_OF_DEVICES.search(" ".join(each.names + each.attributes)) for each in statements)
