"""A pull request's bets on its tests, and the failures that those would have hidden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fastci_action.change import Survey
from fastci_action.evidence.model import History, Workload
from fastci_action.execute.runner import Runner
from fastci_action.prune import prune
from fastci_action.reduce import shrink
from fastci_action.select import Reason


@dataclass(frozen=True)
class Bets:
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    workloads: Mapping[str, Workload] = field(default_factory=dict)


def bets_on(
    selected: Mapping[str, Sequence[Reason]], found: Survey, history: Mapping[str, History]
) -> Bets:
    """A test with a history of any kind is not pruned, and one that has escaped is not shrunk."""
    if not selected or not found.evidence or not found.revision:
        return Bets()
    unharmed = {t: each for t, each in selected.items() if not history.get(t, History()).escapes}
    return Bets(
        prune(selected, found.evidence, protected=history),
        shrink(unharmed, found.evidence, found.revision),
    )


def escapes(bets: Bets, runner: Runner) -> set[str]:
    """Of the failures of a run in full, those that a pull request would have let through."""
    passed = {test for test, each in runner.results.items() if each.outcome == "passed"}
    escaped = {test for test in runner.failures if bets.stand_ins.get(test) in passed}
    shrunk = [test for test in runner.failures if test in bets.workloads and test not in escaped]
    trial = runner.trial()
    trial.run([runner.recordings[test].case for test in shrunk], bets.workloads)
    return escaped | {test for test, each in trial.results.items() if each.outcome == "passed"}
