"""`fastci explain`: the path through the evidence from a change to a test."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastci_action.change import analyse_change
from fastci_action.change.revision import revision_between
from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.evidence.model import Actor, Evidence
from fastci_action.execute.progress import Progress
from fastci_action.pipeline import plan_change
from fastci_action.plan import Plan
from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.report.terminal import Terminal
from fastci_action.select import Graph, Reason, Revision, impact_of
from fastci_action.source.diff import Diff, Edit
from fastci_action.support.text import plural, printable

_MOST_REASONS = 3
_MOST_TESTS = 50


def add_arguments(parser: ArgumentParser) -> None:
    options.add_suite(parser)
    add = parser.add_argument
    add("subject", metavar="SUBJECT", help="a test or part of its id; PATH:LINE; or a data file")
    add("--base", default="HEAD", metavar="REF", help="as for plan (default: HEAD)")


def main(arguments: Namespace) -> int:
    with Project(load_settings(Path.cwd(), arguments)) as project:
        file, _, line = arguments.subject.rpartition(":")
        if line.isdecimal() and "::" not in arguments.subject:
            lines = _explain_place(project, file, int(line))
        elif "::" not in arguments.subject and os.path.isfile(arguments.subject):
            lines = _explain_place(project, arguments.subject, None)
        else:
            plan = plan_change(project, arguments.base, Progress()).plan
            lines = _explain_tests(plan, arguments.subject)
    terminal = Terminal()
    for text in lines:
        indent = text[: len(text) - len(text.lstrip())]
        terminal.line(indent + printable(text), "" if indent else "bold")
    return 0


def _explain_tests(plan: Plan, name: str) -> list[str]:
    tests = [case.id for case in plan.cases if case.id == name] or [
        case.id for case in plan.cases if name in case.id
    ]
    if not tests:
        raise UserError(f"no test has {name!r} in its id. Name a test, or a line as PATH:LINE.")
    lines = []
    for test in tests[:_MOST_TESTS]:
        if test not in plan.reasons:
            lines += [f"{test} is unaffected", *_why_not(plan, test)]
        else:
            pruned = f", and pruned for {plan.stand_ins[test]}" if test in plan.stand_ins else ""
            lines += [f"{test} is selected{pruned}", *_paths(plan.reasons[test])]
    return lines + _more(len(tests))


def _why_not(plan: Plan, test: str) -> list[str]:
    revision, evidence = plan.analysis.revision, plan.evidence
    assert revision
    assert evidence
    lines = []
    for path in revision.files:
        if path in revision.diffs and not revision.diffs[path].edits:
            why = "its code is the same"
        elif any(use.actor == Actor("test", test) for use in evidence.uses[path]):
            why = (
                "the test uses this file, but no changed statement, nor a name that depends on one"
            )
        else:
            why = "the test does not use this file, nor a name or state that depends on the change"
        lines.append(f"  {path}: {why}")
    return lines or ["  nothing has changed since the recording"]


def _explain_place(project: Project, file: str, line: int | None) -> list[str]:
    """What a change there would select."""
    found = analyse_change(project)
    if not found.evidence:
        assert found.impact.everything
        raise UserError(found.impact.everything.text)
    path = os.path.relpath(os.path.realpath(file), project.root)
    where = f"{path}:{line}" if line else path
    revision = _as_if_changed(project, found.evidence, found.diffs.get(path), path, line)
    impact = impact_of(Graph(found.evidence, revision))
    if impact.everything:
        return [f"A change to {where} selects every test", *_paths([impact.everything])]
    lines = [f"A change to {where} selects {plural(len(impact.reasons), 'test')}"]
    for test in sorted(impact.reasons)[:_MOST_TESTS]:
        lines += [test, *_paths(impact.reasons[test])]
    if not impact.reasons:
        lines.append("  no recorded test ran or read it, or anything that depends on it")
    return lines + _more(len(impact.reasons))


def _as_if_changed(
    project: Project, evidence: Evidence, diff: Diff | None, path: str, line: int | None
) -> Revision:
    files = evidence.snapshot.files
    if path not in files:
        raise UserError(f"{path} is not among the recorded files")
    revision = replace(revision_between(project, evidence, files, files), files={path: "modified"})
    if path not in revision.old:
        return revision
    if line is None:
        raise UserError(f"name a line of {path}, as {path}:LINE")
    recorded = line
    if diff:
        kept = (old.first for old, new in reversed(diff.kept) if new.header_lines >> line & 1)
        recorded = next(kept, 0)
    places = [
        each for each in revision.old[path].places if each.statement.header_lines >> recorded & 1
    ]
    if not places:
        raise UserError(
            f"no recorded statement is at {path}:{line}: the line is new, or holds no code"
        )
    spot = (places[-1],)
    edit = Edit(spot, spot, spot, is_header=spot[0].statement.kind in ("def", "class"))
    return replace(revision, diffs={path: Diff([edit])})


def _paths(reasons: Sequence[Reason]) -> list[str]:
    lines = []
    for reason in reasons[:_MOST_REASONS]:
        if reason.cause:
            lines += [
                f"  {reason.cause} changed",
                *(f"    → {step}" for step in reason.cause.trail),
            ]
        lines.append(f"    → the test: {reason.text}" if reason.cause else f"  {reason.text}")
    if len(reasons) > _MOST_REASONS:
        lines.append(f"  and {plural(len(reasons) - _MOST_REASONS, 'more reason')}")
    return lines


def _more(tests: int) -> list[str]:
    return [f"and {plural(tests - _MOST_TESTS, 'more test')}"] if tests > _MOST_TESTS else []
