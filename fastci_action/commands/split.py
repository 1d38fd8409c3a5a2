"""`fastci split`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.execute.progress import Progress
from fastci_action.pipeline import plan_change
from fastci_action.project.context import Project
from fastci_action.project.settings import load_settings
from fastci_action.record import work_to_record
from fastci_action.report import wording
from fastci_action.report.files import write_json
from fastci_action.shards.model import Split
from fastci_action.shards.splitting import Work, shards_needed, split
from fastci_action.support.text import plural


def add_arguments(parser: ArgumentParser) -> None:
    options.add_no_prune(parser)
    options.add_no_reduce(parser)
    options.add_suite(parser)
    add = parser.add_argument
    add("--json", type=Path, required=True, metavar="FILE", help="write the split, for --split")
    add("--base", metavar="REF", help="split `run --base REF` (default: split `record`)")
    add("--full", action="store_true", help="split `record --full`")
    add("--shadow", action="store_true", help="split `run --shadow`")
    add(
        "--max-shards",
        type=options.count,
        default=options.MAX_SHARDS,
        metavar="N",
        help="use no more shards than this (default: %(default)s)",
    )
    add(
        "--shard-time",
        type=options.duration,
        default=options.SHARD_SECONDS,
        metavar="DURATION",
        help="use as few shards as take about this long each (default: %(default)ss)",
    )


def main(arguments: Namespace) -> int:
    if arguments.full if arguments.base else arguments.shadow:
        raise UserError("--shadow splits a run and needs --base; --full splits a recording")
    with Project(load_settings(Path.cwd(), arguments)) as project:
        work = work_of(project, arguments.base, arguments.full or arguments.shadow)
    write_json(arguments.json, split_and_show(work, arguments.max_shards, arguments.shard_time))
    return 0


def work_of(project: Project, base: str | None, is_everything: bool) -> Work:
    """Of a run, or with no base of a recording. The shards report what does not collect."""
    progress = Progress()
    if not base:
        return work_to_record(project, progress, full=is_everything)
    return plan_change(project, base, progress).plan.work(shadow=is_everything)


def split_and_show(work: Work, most: int, seconds: float) -> Split:
    made = split(work, shards_needed(work, most, seconds))
    tests, shards = plural(len(work.cases), "test"), len(made.seconds)
    times = ", ".join(map(wording.duration, made.seconds))
    print(f"FastCI split {tests} into {plural(shards, 'shard')}, predicted to take {times}")
    return made
