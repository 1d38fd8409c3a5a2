"""`fastci record`"""

import math
from argparse import Namespace
from collections import Counter
from pathlib import Path

from fastci_action.project.context import Project
from fastci_action.project.settings import Settings, load_settings
from fastci_action.recording import PENDING, record
from fastci_action.report import wording
from fastci_action.report.progress import Progress
from fastci_action.report.terminal import Terminal


def main(arguments: Namespace) -> int:
    return record_and_show(load_settings(Path.cwd(), arguments), arguments.full, arguments.budget)


def record_and_show(settings: Settings, full: bool = False, budget: float = math.inf) -> int:
    with Project(settings) as project:
        recorded = record(project, Progress(), full, budget)
    terminal, tests = Terminal(), recorded.tests
    for error in recorded.errors:
        title, _, output = error.partition("\n")
        terminal.failure(title, (), output)
    for test, result in recorded.results.items():
        if result.outcome == "failed":
            output = result.test.output or result.test.message
            terminal.failure(f"{test} failed", result.activity.diagnoses, output)
        elif result.outcome == "needs-gpu":
            why = result.test.message.strip().partition("\n")[0]
            text = f"{test} needs a real GPU: {why}"
            terminal.line(wording.printable(text), "yellow")
        elif result.simulated_failure:
            why = result.simulated_failure.strip().partition("\n")[0]
            terminal.line(wording.printable(f"{test} passes only without GPUs: {why}"), "yellow")
    for test in sorted(recorded.escaped):
        text = f"{test} escaped: its pull request deferred it. From now on it runs in full."
        terminal.line(wording.printable(text), "red")
    for note in project.notes:
        terminal.line(note, "yellow")

    results = recorded.results.values()
    outcomes = Counter(each.outcome.replace("needs-gpu", "left for a real GPU") for each in results)
    pending = sum(each.blind_spot == PENDING for each in tests.values())
    counts = {
        **outcomes,
        "on simulated GPUs": sum(each.activity.gpus > 0 for each in results),
        "with a smaller workload for pull requests": len(recorded.calibrations),
        "escaped": len(recorded.escaped),
        "unaffected": len(tests) - len(results) - pending,
        "left for the next recording": pending,
    }
    parts = ", ".join(f"{number:,} {label}" for label, number in counts.items() if number)
    terminal.line(f"FastCI recorded {wording.plural(len(tests), 'test')}: {parts}", "bold")
    is_unfinished = pending and budget == math.inf
    return int(bool(outcomes["failed"] or recorded.errors or is_unfinished))
