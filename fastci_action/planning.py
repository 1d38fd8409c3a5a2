"""From a change to a plan: select, prune, shrink and order."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fastci_action.deferral import Bets, bets_on
from fastci_action.evidence.model import Case, Evidence, History, Recording, Workload
from fastci_action.execute.runner import Runner
from fastci_action.order import order, over_budget
from fastci_action.project.context import Project
from fastci_action.project.repository import Change
from fastci_action.report.progress import Progress
from fastci_action.risk import Risk, risks
from fastci_action.select import Reason, add_predecessors, select
from fastci_action.shards.model import Shard, Share
from fastci_action.shards.splitting import UNKNOWN_SECONDS, Work, share_of
from fastci_action.survey import Survey, current_cases, survey

STALE_DAYS = 7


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
    order_bound = add_predecessors(reasons, history, cases)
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
