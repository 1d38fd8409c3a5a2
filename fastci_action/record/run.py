"""A recording so far. Each of its stages takes one, and returns the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fastci_action.change import ChangeAnalysis
from fastci_action.confirm.retry import Finding
from fastci_action.evidence.model import Case, History
from fastci_action.execute.options import RunOptions
from fastci_action.execute.results import Results
from fastci_action.record.without_gpus import WithoutGpus

PENDING = "the recording stopped before it ran"


@dataclass(frozen=True)
class RecordRun:
    analysis: ChangeAnalysis
    history: Mapping[str, History]
    options: RunOptions
    pace: float | None
    cases: Sequence[Case] = ()  # every test
    due: frozenset[str] = frozenset()  # those that the evidence no longer vouches for
    results: Results = field(default_factory=Results)
    findings: Mapping[str, Finding] = field(default_factory=dict)
    without_gpus: WithoutGpus = field(default_factory=WithoutGpus)
    escaped: frozenset[str] = frozenset()

    @property
    def starts_afresh(self) -> bool:
        return self.options.starts_afresh

    @property
    def is_complete(self) -> bool:
        """Then its coverage can be held to the project's floor."""
        has_failed = self.results.errors or self.results.failures
        return not has_failed and self.options.deadline == math.inf

    @property
    def new_history(self) -> dict[str, History]:
        return {
            test: History(
                int(result.outcome == "failed"),
                escapes=int(test in self.escaped),
                after=self.findings[test].after if test in self.findings else None,
            )
            for test, result in self.results.of.items()
        }

    def then(self, later: Results) -> "RecordRun":
        return replace(self, results=self.results.then(later))

    def with_errors(self, *errors: str) -> "RecordRun":
        return replace(self, results=self.results.with_errors(*errors))
