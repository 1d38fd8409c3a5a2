"""The command line of `fastci`, and the one place where failures become exit statuses."""

import argparse
import importlib
import math
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from fastci_action.errors import UserError

MAX_SHARDS = 8
SHARD_SECONDS = 300
_EXIT_STATUSES = (
    "Exit status: 0 all well, 1 a test failed or a fault was diagnosed, "
    "2 bad input or FastCI's own failure."
)


def main(argv: Sequence[str]) -> int:
    own, passed_on = list(argv), None
    if "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    arguments = _parser(chosen=own[0] if own else "").parse_args(own)
    arguments.passed_on = passed_on
    return exit_status(lambda: _module_of(arguments.command).main(arguments))


def _module_of(command: str) -> ModuleType:
    """Imported late, so that each command pays only for the libraries that it uses."""
    return importlib.import_module(f"fastci_action.commands.{command}")


def exit_status(job: Callable[[], int]) -> int:
    # A cancelled CI job or a closed terminal. Unwinding the stack is what stops the tests.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        return job()
    except KeyboardInterrupt:
        print("fastci: interrupted", file=sys.stderr)
        return 130
    except (UserError, OSError) as error:
        text = f"fastci: {error}"
    except Exception:
        text = f"{traceback.format_exc()}fastci: this is a fault in FastCI; please report it."
    from fastci_action.support.redaction import redacted

    print(redacted(text), file=sys.stderr)
    return 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"fastci {version('fastci')}")
        parser.exit()


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastci",
        description="Runs the tests that a change can break, on simulated GPUs if need be.",
        epilog=_EXIT_STATUSES,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, tail: str = "") -> argparse.ArgumentParser:
        usage = f"%(prog)s [options] {tail}"
        return commands.add_parser(
            name, help=summary, description=summary, usage=usage, epilog=_EXIT_STATUSES
        )

    pytest_args = "[-- PYTEST_ARGS]"
    demo = command("demo", "Test a faulty pull request on the bundled example.")
    record = command(
        "record", "Store what each test depends on, running those that need it.", pytest_args
    )
    plan = command("plan", "Decide which tests a change needs, and run none.", pytest_args)
    run = command("run", "Run the tests that a change needs, and report.", pytest_args)
    split = command(
        "split", "Deal the tests of a run or a recording to shards of equal time.", pytest_args
    )
    explain = command(
        "explain",
        "Show why a test is selected, or what a line would select.",
        f"SUBJECT {pytest_args}",
    )
    replay = command(
        "replay", "Measure FastCI beside the full suite on past commits.", f"A..B {pytest_args}"
    )
    doctor = command("doctor", "Say what FastCI finds here, and what is missing.", pytest_args)
    # These share no option with another command, and their modules declare their own.
    for name, summary, tail in (
        ("merge", "Join shards or suites into one report, or one store.", "PATH..."),
        ("comment", "Post a report on a pull request, or update it.", "REPORT"),
        ("sim", "Run any command on simulated GPUs.", "-- COMMAND"),
        ("diagnose", "Find the culprit in the dumps or traces of a real job.", "DIR"),
        ("cluster", "Size a fabric, and estimate training on it.", ""),
    ):
        apart = command(name, summary, tail)
        if name == chosen:
            _module_of(name).add_arguments(apart)

    for each in (plan, run):
        each.add_argument(
            "--base", required=True, metavar="REF", help="the branch that the change will join"
        )
    for each in (plan, run, split, replay):
        each.add_argument("--no-prune", action="store_true", help="keep equivalent tests")
    for each in (record, run, split, replay):
        each.add_argument("--no-reduce", action="store_true", help="leave workloads at full size")
    for each in (record, plan, run, split, explain, replay, doctor):
        _add_suite_options(each)
    for each in (demo, plan, run, replay):
        each.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    for each in (demo, run):
        each.add_argument("--markdown", type=Path, metavar="FILE", help="write the comment")
    run.add_argument(
        "--needs-gpu",
        type=Path,
        metavar="FILE",
        help="list the tests that need a real GPU, for `pytest @FILE`",
    )
    run.add_argument("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    run.add_argument("--html", type=Path, metavar="FILE", help="write the report as a web page")
    run.add_argument("--fail-fast", action="store_true", help="stop at the first failure")
    for each in (plan, run):
        each.add_argument(
            "--budget",
            type=duration,
            metavar="DURATION",
            help="run the riskiest tests that fit (90s, 10m, 2h), and defer the others",
        )
    for each in (run, replay):
        each.add_argument(
            "--jobs", type=_count, metavar="N", help="cores to share among tests (default: all)"
        )
    run.add_argument(
        "--shadow",
        action="store_true",
        help="run every test, and report what FastCI would have saved and missed",
    )
    for each in (record, run):
        each.add_argument("--shard", metavar="K/N", help="take only the Kth of N shares, from 1")
        each.add_argument(
            "--split", type=Path, metavar="FILE", help="the shares, as `fastci split` dealt them"
        )
    record.add_argument(
        "--part", type=Path, metavar="DIR", help="where a shard leaves its work for `fastci merge`"
    )
    _add_split_options(split)
    _add_replay_options(replay)
    record.add_argument("--full", action="store_true", help="start again, and run every test")
    record.add_argument(
        "--budget",
        type=duration,
        default=math.inf,
        metavar="DURATION",
        help="start no test after this long (90s, 10m, 2h); the next recording goes on from there",
    )
    explain.add_argument(
        "subject", metavar="SUBJECT", help="a test or part of its id; PATH:LINE; or a data file"
    )
    explain.add_argument(
        "--base", default="HEAD", metavar="REF", help="as for plan (default: HEAD)"
    )
    return parser


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no duration such as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def _add_split_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", type=Path, required=True, metavar="FILE", help="write the split, for --split")
    add("--base", metavar="REF", help="split `run --base REF` (default: split `record`)")
    add("--full", action="store_true", help="split `record --full`")
    add("--shadow", action="store_true", help="split `run --shadow`")
    add(
        "--max-shards",
        type=_count,
        default=MAX_SHARDS,
        metavar="N",
        help="use no more shards than this (default: %(default)s)",
    )
    add(
        "--shard-time",
        type=duration,
        default=SHARD_SECONDS,
        metavar="DURATION",
        help="use as few shards as take about this long each (default: %(default)ss)",
    )


def _add_replay_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="A..B", help="the commits after A, up to B")
    parser.add_argument(
        "--path", action="append", default=[], help="only commits that touch it; may be repeated"
    )
    parser.add_argument(
        "--seed-faults", type=int, metavar="SEED", help="also try each commit with a fault in it"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the times as SVG")
    parser.add_argument("--restart", action="store_true", help="forget the commits already done")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1")
    return int(text)


def _add_suite_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python", metavar="PATH", help="the project's interpreter (default: python on PATH)"
    )
    parser.add_argument(
        "--launcher",
        metavar="COMMAND",
        help="starts a pytest for each rank, as in 'torchrun --nproc-per-node 8'",
    )
    parser.add_argument(
        "--cluster",
        choices=("auto", "sim", "off"),
        help="whether to simulate GPUs (default: auto, if the project has torch and no GPU)",
    )
    parser.add_argument("--gpus", type=int, metavar="N", help="simulated GPUs (default: 8)")
    parser.add_argument(
        "--topology", metavar="NAME", help="a preset or a file, to time simulated collectives on"
    )
    parser.add_argument(
        "--store", type=Path, metavar="DIR", help="where evidence is kept (default: .fastci)"
    )
