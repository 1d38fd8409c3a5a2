"""A pull request's run so far. Each stage after the plan takes one, and returns the next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fastci_action.compare.model import Comparison
from fastci_action.confirm.retry import Finding
from fastci_action.execute.options import RunOptions
from fastci_action.execute.results import Results
from fastci_action.plan import Plan
from fastci_action.select import Reason


@dataclass(frozen=True)
class Run:
    plan: Plan
    options: RunOptions
    results: Results
    findings: Mapping[str, Finding] = field(default_factory=dict)
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)  # of training
    unreached: frozenset[str] = frozenset()  # for want of time, or after a failure
    escaped: frozenset[str] = frozenset()  # failures that pruning or reducing would have hidden
    miscalibrated: frozenset[str] = frozenset()  # they failed only at the reduced size
    compared: frozenset[str] = frozenset()  # reduced tests, with the base's values
    repeated: frozenset[str] = frozenset()  # without GPUs

    @property
    def must_stop(self) -> bool:
        return self.options.must_stop(self.results)

    @property
    def blocking(self) -> list[str]:
        """The failures that no setting allows."""
        return [test for test in self.results.failures if test not in self.options.tolerated]

    @property
    def has_failed(self) -> bool:
        return bool(self.results.errors or self.blocking)

    @property
    def has_new_failure(self) -> bool:
        old = {test for test, each in self.findings.items() if each.blame == "base"}
        return bool(self.results.errors) or not old.issuperset(self.blocking)

    def then(self, later: Results) -> "Run":
        return replace(self, results=self.results.then(later))

    def with_more(self, tests: Mapping[str, Reason]) -> "Run":
        return replace(self, plan=self.plan.with_more(tests))

    def without_results(self, tests: Collection[str]) -> "Run":
        return replace(
            self,
            options=replace(self.options, tolerated=self.options.tolerated.difference(tests)),
            results=self.results.without(tests),
            findings={test: each for test, each in self.findings.items() if test not in tests},
        )

    def with_other_shards_failures(self) -> "Run":
        """As errors, since the shard that has such a test does not know to run it."""
        errors = (
            f"{test} fails after this shard's tests.\n{self.results.of[test].test.output}"
            for test in self.blocking
            if not self.plan.owns(test)
        )
        return replace(self, results=self.results.with_errors(*errors))
