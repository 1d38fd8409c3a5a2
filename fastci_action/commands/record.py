"""`fastci record`"""

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.execute.progress import Progress
from fastci_action.execute.tracebacks import first_line
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings, load_settings
from fastci_action.record import PENDING, Recorded, record
from fastci_action.report import training, wording
from fastci_action.report.model import Entry
from fastci_action.report.reproduce import with_failure_details
from fastci_action.report.terminal import Terminal
from fastci_action.shards.model import shard_in
from fastci_action.support import clock
from fastci_action.support.redaction import redacted
from fastci_action.support.text import printable

_MOST_REDUCED = 50


def add_arguments(parser: ArgumentParser) -> None:
    options.add_no_reduce(parser)
    options.add_suite(parser)
    options.add_shard(parser)
    add = parser.add_argument
    add("--part", type=Path, metavar="DIR", help="where a shard leaves its work for `fastci merge`")
    add("--full", action="store_true", help="start again, and run every test")
    add(
        "--budget",
        type=options.duration,
        default=math.inf,
        metavar="DURATION",
        help="start no test after this long (90s, 10m, 2h); the next recording goes on from there",
    )


def main(arguments: Namespace) -> int:
    settings, shard = load_settings(Path.cwd(), arguments), shard_in(arguments)
    if bool(shard) != bool(arguments.part):
        raise UserError("--shard and --part go together; `fastci merge` then joins the parts")
    full, budget = arguments.full, arguments.budget
    if not shard:
        return record_and_show(settings, full, budget)
    with Project(settings) as project:
        recorded = record(project, Progress(), full, budget, (shard, arguments.part))
    return show(project, recorded, budget)


def record_and_show(settings: Settings, full: bool = False, budget: float = math.inf) -> int:
    with Project(settings) as project:
        recorded = record(project, Progress(), full, budget)
    return show(project, recorded, budget)


def show(project: Project, recorded: Recorded, budget: float = math.inf) -> int:
    """Returns the exit status."""
    terminal, tests = Terminal(), recorded.tests
    terminal.errors(recorded.errors)
    terminal.failures(_failures(project, recorded))
    for test, result in recorded.results.items():
        if result.outcome == "needs-gpu":
            why = first_line(result.test.message)
            text = f"{test} needs a real GPU: {why}"
            terminal.line(printable(text), "yellow")
        elif result.simulated_failure:
            why = first_line(result.simulated_failure)
            terminal.line(printable(f"{test} passes only without GPUs: {why}"), "yellow")
    for test in sorted(recorded.escaped):
        text = f"{test} escaped: its pull request deferred it. From now on it runs in full."
        terminal.line(printable(text), "red")
    terminal.remarks("Faults of training, which fail only where they are new:", _faults(recorded))
    _name_the_reduced(terminal, recorded)
    for note in project.notes:
        terminal.line(note, "yellow")

    results = recorded.results.values()
    outcomes = Counter[str](each.outcome for each in results)
    pending = sum(each.blind_spot == PENDING for each in tests.values())
    counts = {
        **outcomes,
        "on simulated GPUs": sum(each.activity.gpus > 0 for each in results),
        "reduced for pull requests": len(recorded.calibrations),
        "escaped": len(recorded.escaped),
        "unaffected": len(tests) - len(results) - pending,
        "left for the next recording": pending,
    }
    terminal.line(f"Took {wording.duration(clock.elapsed())}")
    terminal.line(wording.recorded(len(tests), counts), "bold")
    is_unfinished = pending and budget == math.inf
    return int(bool(outcomes["failed"] or recorded.errors or is_unfinished))


def _failures(project: Project, recorded: Recorded) -> list[Entry]:
    entries = (
        Entry(
            id=test,
            decision="run",
            reason="",
            outcome="failed",
            message=result.test.message,
            output=result.test.output,
            diagnoses=result.activity.diagnoses,
        )
        for test, result in recorded.results.items()
        if result.outcome == "failed"
    )
    return redacted([with_failure_details(entry, project) for entry in entries])


def _faults(recorded: Recorded) -> list[training.Remark]:
    entries = [
        Entry(id=test, decision="run", reason="", known_diagnoses=found)
        for test, result in recorded.results.items()
        if (
            found := tuple(
                f.diagnosis for f in result.activity.observation.findings if not f.needs_base
            )
        )
    ]
    return training.known_faults(entries)


def _name_the_reduced(terminal: Terminal, recorded: Recorded) -> None:
    """Those that gain most come first."""
    full = {test: recorded.tests[test].seconds for test in recorded.calibrations}
    reduced = sorted(
        recorded.calibrations.items(), key=lambda each: each[1].seconds - full[each[0]]
    )
    if reduced:
        terminal.line("Reduced for pull requests:", "bold")
    for test, small in reduced[:_MOST_REDUCED]:
        times = f"{wording.duration(small.seconds)} instead of {wording.duration(full[test])}"
        terminal.line(f"  {printable(test)}: {wording.workload(small)}; {times}")
    if left := len(reduced[_MOST_REDUCED:]):
        terminal.line(f"  and {left:,} more")
