"""`fastci replay`"""

import shutil
from argparse import Namespace
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import track

from fastci_action.errors import UserError
from fastci_action.evidence.store import make_folder
from fastci_action.project.settings import load_settings
from fastci_action.replay import showing
from fastci_action.replay.checkout import Checkout, Step
from fastci_action.replay.measuring import Bench
from fastci_action.replay.model import FORMAT, Replay, totals_of
from fastci_action.report.files import write_json
from fastci_action.report.terminal import Terminal
from fastci_action.report.wording import printable

_FOR_RUN = ("python", "launcher", "cluster", "gpus", "topology", "jobs")


def main(arguments: Namespace) -> int:
    settings = load_settings(Path.cwd(), arguments)
    home = make_folder(make_folder(Path(settings.store).resolve()) / "replay")
    checkout = Checkout(home)
    steps = checkout.steps(arguments.range, arguments.path)
    identity = msgspec.json.encode([steps, settings, arguments.seed_faults])
    folder = home / blake2b(identity, digest_size=8).hexdigest()
    if arguments.restart:
        shutil.rmtree(folder, ignore_errors=True)
    bench = Bench(checkout, settings, _flags(arguments), make_folder(folder), arguments.seed_faults)
    try:
        replay = _measure(steps, bench)
    finally:
        checkout.go_home()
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
            replay.skipped[step.commit] = str(error)
            Terminal().line(
                f"{step.commit[:8]} is left out: {printable(str(error))[:300]}", "yellow"
            )
            continue
        Terminal().line(showing.line_of(done[step.commit]))
        commits = tuple(done[each.commit] for each in steps if each.commit in done)
        replay = replace(replay, commits=commits, simulated_gpus=bench.simulated_gpus)
        write_json(file.with_suffix(".new"), replay)
        file.with_suffix(".new").replace(file)
    return replay


def _flags(arguments: Namespace) -> list[str]:
    given = vars(arguments)
    flags = [f"--{name}={given[name]}" for name in _FOR_RUN if given[name] is not None]
    flags += [f"--no-{stage}" for stage in ("prune", "reduce") if given[f"no_{stage}"]]
    return [*flags, "--", *(arguments.passed_on or ())]
