"""The tests that a change reaches, with all that they need in order to end as in a whole run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import Actor, Case, History
from fastci_action.execute.collect import Collection
from fastci_action.execute.options import RunOptions
from fastci_action.plan import without_gpus
from fastci_action.select import Reason, add_predecessors, select
from fastci_action.shared_state import Sharing

_SNAPSHOTS = Reason("unsure", "a test is gone, and only a whole run can find its snapshots unused")
_SKIPS_ITSELF = Reason("itself", "its file now skips itself")


@dataclass(frozen=True)
class Selection:
    cases: Sequence[Case]  # every test
    reasons: Mapping[str, list[Reason]]  # of the selected ones
    order_bound: frozenset[str]  # those that depend on order, and those that they depend on
    sharing: Sharing
    on_cpu: frozenset[str]  # those that may meet the change in another way without GPUs
    options: RunOptions  # to run them with


def select_tests(
    collection: Collection,
    analysis: ChangeAnalysis,
    history: Mapping[str, History],
    options: RunOptions,
) -> Selection:
    evidence, impact = analysis.evidence, analysis.impact
    gone = tests_gone(collection.cases, analysis)
    # A run shows these as skipped. A recording has no more use for them.
    files = () if options.is_recording else collection.skipped_files
    skipping = [case for case in gone if case.id.partition("::")[0] in files]
    cases = [*collection.cases, *skipping]
    skips = {case.id: [*impact.reasons.get(case.id, ()), _SKIPS_ITSELF] for case in skipping}
    reasons = select(cases, replace(impact, reasons=impact.reasons | skips), evidence)
    is_whole = _leaves_snapshots_unused(gone, analysis)
    for case in cases if is_whole else ():
        reasons.setdefault(case.id, []).append(_SNAPSHOTS)
    on_cpu = without_gpus.to_repeat(reasons, impact, evidence, cases) if evidence else set()
    remembered = add_predecessors(reasons, history, cases)
    sharing = Sharing(cases, analysis)
    bound = remembered | sharing.complete(reasons, is_collected=not collection.results.errors)
    stateful = evidence.snapshot.stateful_files if evidence else ()
    options = replace(
        options,
        changed_tests=_edited(reasons, analysis),
        also_collected=None if remembered else stateful,
        known_broken=collection.broken_files,
    )
    bound = frozenset(reasons) if is_whole else bound
    return Selection(cases, reasons, bound, sharing, frozenset(on_cpu), options)


def tests_gone(cases: Iterable[Case], analysis: ChangeAnalysis) -> list[Case]:
    present = {case.id for case in cases}
    return [each.case for test, each in analysis.recordings.items() if test not in present]


def _edited(selected: Mapping[str, list[Reason]], analysis: ChangeAnalysis) -> frozenset[str]:
    return frozenset(
        test
        for test in selected.keys() & analysis.recordings.keys()
        for each in selected[test]
        if each.kind == "itself"
        or (each.cause and each.cause.path == analysis.recordings[test].case.path)
    )


def _leaves_snapshots_unused(gone: Iterable[Case], analysis: ChangeAnalysis) -> bool:
    """syrupy fails a run for a snapshot that no test uses."""
    evidence, actors = analysis.evidence, {Actor("test", case.id) for case in gone}
    if not actors or not evidence or not analysis.revision:
        return False
    kept = (path for path in evidence.files_used_by(actors) if path not in analysis.revision.files)
    return any("__snapshots__/" in path and path in evidence.snapshot.files for path in kept)
