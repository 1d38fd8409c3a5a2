"""Compares the project with its evidence: the first step of a plan, and of a recording."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from posixpath import dirname
from typing import Protocol

import msgspec

from fastci_action.change.inputs import Inputs
from fastci_action.change.revision import revision_between, unsealed
from fastci_action.change.variables import Variables
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Actor, Case, Evidence, Recording, Suite, package_path
from fastci_action.evidence.store import UnusableStore
from fastci_action.project.context import Project
from fastci_action.project.repository import Change
from fastci_action.select import (
    Flow,
    Graph,
    Impact,
    Reason,
    Revision,
    follow_change,
    follow_collection,
)
from fastci_action.source.diff import Diff
from fastci_action.source.roles import is_test_code
from fastci_action.support.text import plural


class Listener(Protocol):
    """Is told of what an analysis finds as soon as it is plain."""

    def on_difference(self, paths: Collection[str], is_used: bool) -> None:
        """The files that differ from the recorded ones, and whether the suite uses any."""

    def on_collection(self) -> None:
        """pytest must collect."""


@dataclass(frozen=True)
class ChangeAnalysis:
    impact: Impact
    evidence: Evidence | None = None
    revision: Revision | None = None
    diffs: Mapping[str, Diff] = field(default_factory=dict)  # from the recorded files to the disk's
    notes: list[str] = field(default_factory=list)
    flow: Flow | None = None  # that has led to the impact

    @property
    def recordings(self) -> Mapping[str, Recording]:
        return self.evidence.tests if self.evidence else {}

    @property
    def is_of_format_1(self) -> bool:
        return bool(self.evidence and self.evidence.snapshot.is_of_format_1)

    @property
    def graph(self) -> Graph | None:
        return self.flow.graph if self.flow else None

    @property
    def needs_only_imports(self) -> bool:
        """By all signs. Collection may still bring tests to light."""
        impact, paths = self.impact, {each.case.path for each in self.recordings.values()}
        if impact.reasons or impact.everything or not impact.needs_collection:
            return False
        edited = filter(is_test_code, self.revision.files if self.revision else ())
        return set(map(dirname, paths)).isdisjoint(map(dirname, edited))

    def complete(self, collected: Footprints) -> None:
        if self.flow:
            follow_collection(self.flow, collected)

    def superseded_by(self, rerun: Collection[str], cases: Collection[Case]) -> set[Actor]:
        """Tests that ran again or are gone, and shared work that only such tests used."""
        remaining = {case.id for case in cases}.difference(rerun)
        actors = {Actor("test", test) for test in self.recordings if test not in remaining}
        actors.update(each for test in list(actors) for each in self.recordings[test.name].shared)
        return actors.difference(
            *(self.recordings[test].shared for test in remaining & self.recordings.keys())
        )

    def reimported(self, footprints: Footprints) -> set[Actor]:
        """The top levels that may now run otherwise, and that were seen to run again."""
        paths = (p for p in self.impact.imports_at_risk if Actor("import", p) in footprints.of)
        uses = ((p, use) for p in paths if self.evidence for use in self.evidence.uses[p])
        return {use.actor for path, use in uses if use.actor[:2] == ("import", path)}


def analyse_change(
    project: Project, change: Change | None = None, listener: Listener | None = None
) -> ChangeAnalysis:
    try:
        evidence = project.store.evidence()
        if evidence:
            return _compare(project, evidence, change, listener)
        others = "".join(
            f"; there is some for {_describe(s)}" for s in project.store.recorded_suites()
        )
        why = f"there is no evidence yet for {_describe(project.suite)}{others}"
    except UnusableStore as error:
        why = project.store.problem = str(error)
    reason = Reason("unsure", f"{why}. Run `fastci record` on the default branch")
    return ChangeAnalysis(Impact(everything=reason, needs_collection=True))


def _compare(
    project: Project, evidence: Evidence, change: Change | None, listener: Listener | None
) -> ChangeAnalysis:
    files, presumed = unsealed(project, evidence)
    snapshot = msgspec.structs.replace(evidence.snapshot, files=files)
    evidence = msgspec.structs.replace(evidence, snapshot=snapshot)
    target, notes = dict(project.files), []
    since_recording = {path for path, _ in snapshot.files.items() ^ target.items()}
    if listener:
        listener.on_difference(since_recording, any(evidence.uses[p] for p in since_recording))
    if change:
        # Evidence recorded after a change is compared with the base, to find the same tests.
        for path in change.before.keys() - since_recording:
            target.pop(path, None)
            if digest := change.before[path]:
                target[path] = digest
        if besides := since_recording - change.before.keys():
            notes.append(
                f"The evidence and the base differ in {plural(len(besides), 'file')}, such as "
                f"{min(besides)}. The tests that they affect run too."
            )

    differing = snapshot.packages.keys() ^ project.interpreter.packages.keys()
    drifted = sorted(each for each in differing if _may_drift(each, project.settings.drift))
    if drifted:
        notes.append(
            f"These packages may drift and have, which selects no test: {', '.join(drifted)}."
        )
    modules = {**snapshot.packages, **project.modules_of(differing - snapshot.packages.keys())}
    inputs = Inputs(project).compared_with(snapshot.inputs or {})
    inputs.update((path, "unknown") for path in presumed)
    inputs.update((package_path(name), "same") for each in differing for name in modules[each])
    variables = Variables(project).compared_with(snapshot)
    revision = replace(
        revision_between(project, evidence, snapshot.files, target),
        packages={each: modules[each] for each in sorted(differing.difference(drifted))},
        variables={name: each == "changed" for name, each in variables.items() if each != "same"},
        inputs={path: each == "changed" for path, each in inputs.items() if each != "same"},
    )
    if drifted:  # a requirement may have changed on purpose
        revision = replace(revision, redescribed=frozenset())
    diffs = {path: diff for path, diff in revision.diffs.items() if path in since_recording}
    graph = Graph(evidence, revision)
    if listener and not revision.packages and graph.edits_what_is_collected():
        listener.on_collection()
    flow = follow_change(graph)
    return ChangeAnalysis(flow.impact, evidence, revision, diffs, notes, flow)


def _may_drift(package: str, patterns: Collection[str]) -> bool:
    name = package.partition("-")[0].lower()  # as in its folder's name, where "-" is "_"
    return any(fnmatch(name, each.lower().replace("-", "_").replace(".", "_")) for each in patterns)


def _describe(suite: Suite) -> str:
    cluster = f"{suite.simulated_gpus} simulated GPUs" if suite.simulated_gpus else "no simulation"
    folder = "" if suite.folder == "." else f" in {suite.folder}"
    command = shlex.join(["pytest", *suite.pytest_args])
    return f"`{command}`{folder} (Python {suite.python}, {cluster})"
