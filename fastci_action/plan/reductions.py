"""How the selected tests can cost a pull request less: by pruning some, and reducing others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fastci_action.change import ChangeAnalysis
from fastci_action.evidence.model import History, Workload
from fastci_action.prune import prune
from fastci_action.reduce import reduce_workloads
from fastci_action.select import Reason


@dataclass(frozen=True)
class Reductions:
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    workloads: Mapping[str, Workload] = field(default_factory=dict)


def prune_and_reduce(
    selected: Mapping[str, Sequence[Reason]],
    analysis: ChangeAnalysis,
    history: Mapping[str, History],
) -> Reductions:
    """A test with a history of any kind is not pruned, and one that has escaped is not reduced."""
    if not selected or not analysis.evidence or not analysis.revision:
        return Reductions()
    unharmed = {t: each for t, each in selected.items() if not history.get(t, History()).escapes}
    return Reductions(
        prune(selected, analysis.evidence, protected=history),
        reduce_workloads(unharmed, analysis.evidence, analysis.revision),
    )
