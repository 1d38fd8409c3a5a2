"""`fastci record`"""

import math
from argparse import Namespace
from collections import Counter
from pathlib import Path

from fastci_action.errors import UserError
from fastci_action.execute.tracebacks import first_line
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings, load_settings
from fastci_action.recording import PENDING, Recorded, record, record_shard
from fastci_action.report import wording
from fastci_action.report.progress import Progress
from fastci_action.report.terminal import Terminal
from fastci_action.shards.model import shard_in


def main(arguments: Namespace) -> int:
    settings, shard = load_settings(Path.cwd(), arguments), shard_in(arguments)
    if bool(shard) != bool(arguments.part):
        raise UserError("--shard and --part go together; `fastci merge` then joins the parts")
    full, budget = arguments.full, arguments.budget
    if not shard:
        return record_and_show(settings, full, budget)
    with Project(settings) as project:
        recorded = record_shard(project, Progress(), shard, arguments.part, full, budget)
    return show(project, recorded, budget)


def record_and_show(settings: Settings, full: bool = False, budget: float = math.inf) -> int:
    with Project(settings) as project:
        recorded = record(project, Progress(), full, budget)
    return show(project, recorded, budget)


def show(project: Project, recorded: Recorded, budget: float = math.inf) -> int:
    """Returns the exit status."""
    terminal, tests = Terminal(), recorded.tests
    for error in recorded.errors:
        title, _, output = error.partition("\n")
        terminal.failure(title, (), output)
    for test, result in recorded.results.items():
        if result.outcome == "failed":
            output = result.test.output or result.test.message
            terminal.failure(f"{test} failed", result.activity.diagnoses, output)
        elif result.outcome == "needs-gpu":
            why = first_line(result.test.message)
            text = f"{test} needs a real GPU: {why}"
            terminal.line(wording.printable(text), "yellow")
        elif result.simulated_failure:
            why = first_line(result.simulated_failure)
            terminal.line(wording.printable(f"{test} passes only without GPUs: {why}"), "yellow")
    for test in sorted(recorded.escaped):
        text = f"{test} escaped: its pull request deferred it. From now on it runs in full."
        terminal.line(wording.printable(text), "red")
    for note in project.notes:
        terminal.line(note, "yellow")

    results = recorded.results.values()
    outcomes = Counter[str](each.outcome for each in results)
    pending = sum(each.blind_spot == PENDING for each in tests.values())
    counts = {
        **outcomes,
        "on simulated GPUs": sum(each.activity.gpus > 0 for each in results),
        "with a smaller workload for pull requests": len(recorded.calibrations),
        "escaped": len(recorded.escaped),
        "unaffected": len(tests) - len(results) - pending,
        "left for the next recording": pending,
    }
    terminal.line(wording.recorded(len(tests), counts), "bold")
    is_unfinished = pending and budget == math.inf
    return int(bool(outcomes["failed"] or recorded.errors or is_unfinished))
