"""From a change to a plan: select, prune, shrink and order."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fastci_action.change import Survey, current_cases, survey
from fastci_action.confirm import without_gpus
from fastci_action.evidence.model import Actor, Case, Evidence, History, Recording, Workload
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.order import order, over_budget
from fastci_action.order.risk import Risk, risks
from fastci_action.plan.reductions import Bets, bets_on
from fastci_action.project.context import Project
from fastci_action.project.repository import Change
from fastci_action.select import Reason, add_predecessors, select
from fastci_action.shards.model import Shard, Share
from fastci_action.shards.splitting import UNKNOWN_SECONDS, Work, share_of
from fastci_action.shared_state import Sharing

STALE_DAYS = 7
_SNAPSHOTS = Reason("unsure", "a test is gone, and only a whole run can find its snapshots unused")


@dataclass(frozen=True)
class Plan:
    change: Change
    head: str
    simulated_gpus: int
    survey: Survey
    cases: list[Case]  # every test
    reasons: Mapping[str, list[Reason]]  # of the selected ones
    bets: Bets  # all that could be made, whatever the settings
    stand_ins: Mapping[str, str]  # of the pruned ones
    workloads: Mapping[str, Workload]  # of the shrunk ones
    risks: Mapping[str, Risk]
    history: Mapping[str, History]
    order_bound: frozenset[str]  # those that depend on order, and those that they depend on
    sharing: Sharing
    on_cpu: frozenset[str]  # to run without GPUs as well
    notes: list[str]
    is_stale: bool  # the base has moved on, and nothing has recorded for long
    over_budget: frozenset[str] = frozenset()
    share: Share | None = None

    @property
    def evidence(self) -> Evidence | None:
        return self.survey.evidence

    @property
    def recordings(self) -> Mapping[str, Recording]:
        return self.survey.recordings

    def is_stuck(self, test: str) -> bool:
        return self.reasons[test][0].kind == "stuck"

    @property
    def to_run(self) -> set[str]:
        left_out = self.over_budget.union(self.stand_ins)
        own = filter(self.owns, self.reasons)
        return {test for test in own if test not in left_out and not self.is_stuck(test)}

    def owns(self, test: str) -> bool:
        """Or else another shard does."""
        return self.share is None or test in self.share

    def work(self, shadow: bool) -> Work:
        """What all shards together have to do."""
        stuck = set(filter(self.is_stuck, self.reasons))
        cases = [c for c in self.cases if (shadow or c.id in self.reasons) and c.id not in stuck]
        less = {} if shadow else dict.fromkeys(self.stand_ins, 0.0) | self.seconds(self.workloads)
        return Work(cases, self.recordings, self.order_bound, self.stand_ins, less)

    def seconds(self, tests: Iterable[str]) -> dict[str, float]:
        """As far as the evidence can predict."""
        return {test: self._seconds(test) for test in tests}

    def _seconds(self, test: str) -> float:
        if self.evidence and test in self.workloads:
            return self.evidence.calibrations[test].seconds
        return self.recordings[test].seconds if test in self.recordings else UNKNOWN_SECONDS

    def with_more(self, tests: Mapping[str, Reason]) -> "Plan":
        """They run at full size, in pytest's order, in one process."""
        added = {test: [reason] for test, reason in tests.items() if test not in self.reasons}
        return replace(
            self,
            reasons={**self.reasons, **added},
            risks={**self.risks, **risks(added, self.evidence, self.history, {})},
            stand_ins={test: each for test, each in self.stand_ins.items() if test not in tests},
            workloads={test: each for test, each in self.workloads.items() if test not in tests},
            order_bound=self.order_bound.union(tests),
            over_budget=self.over_budget.difference(tests),
        )

    def in_order(self, tests: set[str]) -> list[Case]:
        cases = [case for case in self.cases if case.id in tests]
        return order(cases, self.risks, self.seconds(tests), self.recordings, self.order_bound)


def make_plan(
    project: Project,
    base: str,
    runner: Runner,
    progress: Progress,
    shard: Shard | Share | None = None,
    shadow: bool = False,
) -> Plan:
    """Collection errors are left in `runner.errors`."""
    change = project.repository.change_since(base, project.files)
    found = survey(project, change)
    evidence, impact, notes = found.evidence, found.impact, [*project.notes, *found.notes]
    is_behind = evidence and evidence.snapshot.commit not in (change.base, project.repository.head)
    days = int((time.time() - evidence.snapshot.time) / 86_400) if evidence and is_behind else 0
    if days >= STALE_DAYS:
        notes.append(f"The evidence is {days} days old, and the base has moved on since.")
    runner.recordings = found.recordings
    runner.tracing = replace(runner.tracing, changed=sorted({*found.diffs, *change.lines}))
    cases = current_cases(project, found, runner, progress)
    if impact.everything:
        notes.append(f"Every test runs: {impact.everything.text}.")
    collected = {case.id for case in cases}
    gone = [each.case for test, each in found.recordings.items() if test not in collected]
    skipping = [case for case in gone if case.id.partition("::")[0] in runner.skipped_files]
    for case in skipping:
        impact.add(case.id, Reason("itself", "its file now skips itself"))
    if len(gone) > len(skipping) and not runner.errors:
        first = next(case.id for case in gone if case not in skipping)
        notes.append(
            f"{len(gone) - len(skipping)} recorded test(s) no longer exist, such as {first}."
        )
    cases = [*cases, *skipping]
    reasons = select(cases, impact, evidence)
    history = project.store.history()
    for case in cases if _leaves_snapshots_unused(gone, found) else ():
        reasons.setdefault(case.id, []).append(_SNAPSHOTS)
    on_cpu = without_gpus.to_repeat(reasons, impact, evidence, cases) if evidence else set()
    remembered = add_predecessors(reasons, history, cases)
    sharing = Sharing(cases, found)
    order_bound = remembered | sharing.complete(reasons)
    if any(_SNAPSHOTS in each for each in reasons.values()):
        order_bound = frozenset(reasons)
    prepare(runner, found, reasons, collects_all=bool(remembered))
    bets, settings = bets_on(reasons, found, history), project.settings
    stand_ins = bets.stand_ins if settings.prune else {}
    workloads = bets.workloads if settings.reduce else {}
    past = project.repository.past_of(change.base) if reasons else {}
    plan = Plan(
        change=change,
        head=project.repository.head,
        simulated_gpus=project.suite.simulated_gpus,
        survey=found,
        cases=cases,
        reasons=reasons,
        bets=bets,
        stand_ins=stand_ins,
        workloads={test: each for test, each in workloads.items() if test not in stand_ins},
        risks=risks(reasons, evidence, history, past),
        history=history,
        order_bound=order_bound,
        sharing=sharing,
        on_cpu=frozenset(on_cpu if runner.may_fall_back else ()),
        notes=notes,
        is_stale=days >= STALE_DAYS,
    )
    if shard:
        share = share_of(plan.work(shadow), shard)
        # A split that was planned from other evidence may part a test from its stand-in.
        kept = {test: each for test, each in stand_ins.items() if test in share and each in share}
        plan = replace(plan, share=share, stand_ins=kept)
    if settings.budget is None:
        return plan
    budget = settings.budget - (evidence.snapshot.startup_seconds if evidence else 0)
    # Nothing is known of a new test's length, so only the clock can leave it out.
    known = sorted(plan.to_run & plan.recordings.keys())
    left_out = over_budget(known, plan.risks, plan.seconds(known), budget)
    return replace(plan, over_budget=frozenset(left_out))


def prepare(
    runner: Runner, found: Survey, selected: Mapping[str, list[Reason]], collects_all: bool
) -> None:
    """Tells the runner which files to import besides the tests', and which tests were edited."""
    stateful = found.evidence.snapshot.stateful_files if found.evidence else ()
    runner.also_collected = None if collects_all else stateful
    runner.changed_tests = {
        test
        for test in selected.keys() & found.recordings.keys()
        for each in selected[test]
        if each.kind == "itself"
        or (each.cause and each.cause.path == found.recordings[test].case.path)
    }


def _leaves_snapshots_unused(gone: Iterable[Case], found: Survey) -> bool:
    """syrupy fails a run for a snapshot that no test uses."""
    actors = {Actor("test", case.id) for case in gone}
    if not actors or not found.evidence or not found.revision:
        return False
    read = found.evidence.files_used_by(actors)
    kept = (path for path in read if path not in found.revision.files)
    return any("__snapshots__/" in path and path in found.evidence.snapshot.files for path in kept)
