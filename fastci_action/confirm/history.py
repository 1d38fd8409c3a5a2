"""Adds a run's findings to the store, for later runs to order and prune by."""

from dataclasses import replace

from fastci_action.confirm.run import Run
from fastci_action.errors import UserError
from fastci_action.evidence.model import History
from fastci_action.project.context import Project


def remember(project: Project, run: Run) -> Run:
    runs = {}
    for test, result in run.results.of.items():
        finding = run.findings.get(test)
        is_flaky = bool(finding and finding.blame == "flaky")
        failed = result.outcome == "failed" and not is_flaky
        after = finding.after if finding else None
        runs[test] = History(int(failed), int(is_flaky), int(test in run.escaped), after)
    try:
        if run.plan.evidence and runs:
            project.store.add_history(runs)
            project.store.set_calibrations(dict.fromkeys(run.miscalibrated))
    except (UserError, OSError) as error:  # the verdict does not depend on it
        notes = (*run.plan.notes, f"The failure history was not updated: {error}")
        return replace(run, plan=replace(run.plan, notes=notes))
    return run
