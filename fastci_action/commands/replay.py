"""`fastci replay`"""

import os
import shutil
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import track

from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.evidence.store import make_folder
from fastci_action.project.interpreter import find_python
from fastci_action.project.repository import Repository
from fastci_action.project.settings import Settings, load_settings
from fastci_action.replay import showing
from fastci_action.replay.checkout import Checkout, Step, steps_in
from fastci_action.replay.measuring import Bench
from fastci_action.replay.model import FORMAT, Replay, totals_of
from fastci_action.report.files import write_json
from fastci_action.report.terminal import Terminal
from fastci_action.support.redaction import redacted
from fastci_action.support.text import printable

_FOR_RUN = ("launcher", "cluster", "gpus", "jobs")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_no_prune(parser)
    options.add_no_reduce(parser)
    options.add_suite(parser)
    options.add_json(parser)
    options.add_jobs(parser)
    parser.add_argument("range", metavar="A..B", help="the commits after A, up to B")
    parser.add_argument(
        "--path", action="append", default=[], help="only commits that touch it; may be repeated"
    )
    parser.add_argument(
        "--seed-faults", type=int, metavar="SEED", help="also try each commit with a fault in it"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the times as SVG")
    parser.add_argument("--restart", action="store_true", help="forget the commits already done")


def main(arguments: Namespace) -> int:
    settings = load_settings(Path.cwd(), arguments)
    home = make_folder(make_folder(Path(settings.store).resolve()) / "replay")
    steps = steps_in(arguments.range, arguments.path)
    identity = msgspec.json.encode([steps, settings, arguments.seed_faults])
    folder = home / blake2b(identity, digest_size=8).hexdigest()
    if arguments.restart:
        shutil.rmtree(folder, ignore_errors=True)
    settings = _from_any_tree(settings)
    with Checkout(folder.name, besides=home.parent) as checkout:
        flags = _flags(arguments, settings)
        bench = Bench(checkout, settings, flags, make_folder(folder), arguments.seed_faults)
        replay = _measure(steps, bench)
    if not replay.commits:
        raise UserError(f"no commit could be replayed: {next(iter(replay.skipped.values()))}")

    replay = replace(replay, totals=totals_of(replay.commits))
    for text in showing.summary(replay):
        Terminal().line(text, "bold")
    if arguments.json:
        write_json(arguments.json, replay)
    if arguments.chart:
        arguments.chart.parent.mkdir(parents=True, exist_ok=True)
        arguments.chart.write_text(showing.chart(replay), encoding="utf-8")
    return int(bool(replay.totals and replay.totals.failures_missed))


def _measure(steps: list[Step], bench: Bench) -> Replay:
    """Saves after each commit, and goes on from what was saved."""
    file, done, console = bench.folder / "progress.json", {}, Console(stderr=True)
    replay = Replay()
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if (saved := msgspec.json.decode(file.read_bytes(), type=Replay)).format == FORMAT:
            done = {each.commit: each for each in saved.commits}
            replay = Replay(simulated_gpus=saved.simulated_gpus)
    bench.simulated_gpus = replay.simulated_gpus
    for step in track(steps, "Replaying", console=console, disable=not console.is_terminal):
        try:
            done[step.commit] = done.get(step.commit) or bench.measure(step)
        except UserError as error:
            replay.skipped[step.commit] = why = redacted(str(error))
            Terminal().line(f"{step.commit[:8]} is left out: {printable(why)[:300]}", "yellow")
            continue
        Terminal().line(showing.line_of(done[step.commit]))
        commits = tuple(done[each.commit] for each in steps if each.commit in done)
        replay = replace(replay, commits=commits, simulated_gpus=bench.simulated_gpus)
        write_json(file.with_suffix(".new"), replay)
        file.with_suffix(".new").replace(file)
    return replay


def _from_any_tree(settings: Settings) -> Settings:
    """Paths that mean the same in the replay's work tree as in the user's."""
    root, topology = f"{Repository(Path.cwd()).root}/", settings.topology
    return replace(
        settings,
        python=find_python(settings.python),
        topology=os.path.abspath(topology) if topology and os.path.isfile(topology) else topology,
        pytest_args=tuple(
            os.path.relpath(each) if f"{each}/".startswith(root) else each
            for each in settings.pytest_args
        ),
    )


def _flags(arguments: Namespace, settings: Settings) -> list[str]:
    given = {name: vars(arguments)[name] for name in _FOR_RUN}
    given |= {"python": settings.python, "topology": settings.topology}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    flags += [f"--no-{stage}" for stage in ("prune", "reduce") if not getattr(settings, stage)]
    return [*flags, "--", *settings.pytest_args]
