"""What is to run, and why: the plain data that the deciding stages add up to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import Case, Evidence, History, Recording, Workload
from fastci_action.order import order, over_budget
from fastci_action.order.risk import Risk, risks
from fastci_action.plan.reductions import Reductions
from fastci_action.project.repository import Change
from fastci_action.select import Reason
from fastci_action.shards.model import Shard, Share
from fastci_action.shards.splitting import UNKNOWN_SECONDS, Work, share_of
from fastci_action.shared_state import Sharing

_UNSELECTED = Reason("unsure", "shadow mode runs every test")


@dataclass(frozen=True)
class Plan:
    change: Change
    head: str
    simulated_gpus: int
    analysis: ChangeAnalysis
    cases: Sequence[Case]  # every test
    was_collected: bool  # or else those are the recorded ones
    reasons: Mapping[str, list[Reason]]  # of the selected ones
    possible: Reductions  # whatever the settings
    stand_ins: Mapping[str, str]  # of the pruned ones
    workloads: Mapping[str, Workload]  # of the reduced ones
    risks: Mapping[str, Risk]
    history: Mapping[str, History]
    order_bound: frozenset[str]  # those that depend on order, and those that they depend on
    sharing: Sharing
    on_cpu: frozenset[str]  # to run without GPUs as well
    notes: tuple[str, ...]
    is_stale: bool  # the base has moved on, and nothing has recorded for long
    over_budget: frozenset[str] = frozenset()
    share: Share | None = None
    is_whole: bool = False  # every test runs, as under plain pytest

    @property
    def evidence(self) -> Evidence | None:
        return self.analysis.evidence

    @property
    def recordings(self) -> Mapping[str, Recording]:
        return self.analysis.recordings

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

    def in_order(self, tests: Collection[str]) -> list[Case]:
        cases = [case for case in self.cases if case.id in tests]
        return order(cases, self.risks, self.seconds(tests), self.recordings, self.order_bound)

    def at_full_size(self, tests: Collection[str]) -> "Plan":
        return replace(self, workloads={t: e for t, e in self.workloads.items() if t not in tests})

    def unpruned(self, tests: Collection[str]) -> "Plan":
        return replace(self, stand_ins={t: e for t, e in self.stand_ins.items() if t not in tests})

    def for_shard(self, shard: Shard | Share, shadow: bool) -> "Plan":
        share = share_of(self.work(shadow), shard)
        # A split that was planned from other evidence may part a test from its stand-in.
        parted = {t for t, each in self.stand_ins.items() if t not in share or each not in share}
        return replace(self.unpruned(parted), share=share)

    def within(self, budget: float) -> "Plan":
        """Nothing is known of a new test's length, so only the clock can leave it out."""
        budget -= self.evidence.snapshot.startup_seconds if self.evidence else 0
        known = sorted(self.to_run & self.recordings.keys())
        left_out = over_budget(known, self.risks, self.seconds(known), budget)
        return replace(self, over_budget=frozenset(left_out))

    def of_everything(self, collected: Sequence[Case]) -> "Plan":
        """For shadow mode."""
        cases = {case.id: case for case in collected}
        cases |= {c.id: c for c in self.cases if c.id in self.reasons and c.id not in cases}
        return replace(
            self,
            cases=list(cases.values()),
            reasons={test: self.reasons.get(test, [_UNSELECTED]) for test in cases},
            risks={test: self.risks.get(test, Risk(0, ())) for test in cases},
            stand_ins={},
            over_budget=frozenset(),
        )
