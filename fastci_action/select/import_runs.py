"""Which statements an import comes to: on the base as recorded, at the head as collected."""

from collections import defaultdict

from fastci_action.evidence.footprints import Footprints
from fastci_action.select.effects import IfRun
from fastci_action.select.graph import Graph
from fastci_action.source.lines import Lines


def ran_on_base(graph: Graph, step: IfRun) -> bool:
    uses = graph.evidence.uses[step.path]
    return any(use.lines & step.lines for use in uses if use.actor[:2] == ("import", step.module))


class Collected:
    def __init__(self, footprints: Footprints) -> None:
        self._is_blind = bool(footprints.blind_spot_for_all)
        self._ran: dict[str, dict[str, Lines]] = defaultdict(lambda: defaultdict(int))
        self.files = {path for each in footprints.of.values() for path in each.ran}
        for actor, footprint in footprints.of.items():
            for (path, _), lines in footprint.lines.items() if actor.kind == "import" else ():
                self._ran[actor.name][path] |= lines

    def may_run(self, step: IfRun) -> bool:
        """A module that collection no longer imports may yet be imported by a test."""
        if self._is_blind or step.module not in self._ran:
            return True
        return bool(self._ran[step.module][step.path] & step.lines)
