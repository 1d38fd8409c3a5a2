"""The options that several commands have. Each `dest` that is a setting's name overrides it."""

import argparse
import re
from argparse import ArgumentParser
from pathlib import Path

MAX_SHARDS = 8
SHARD_SECONDS = 300


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no duration such as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1")
    return int(text)


def add_suite(parser: ArgumentParser) -> None:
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
    add_gpu_model(parser)
    parser.add_argument(
        "--topology", metavar="NAME", help="a preset or a file, to time simulated collectives on"
    )
    parser.add_argument(
        "--store", type=Path, metavar="DIR", help="where evidence is kept (default: .fastci)"
    )


def add_gpu_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-model", choices=("a100", "h100", "b200"), help="of simulated GPUs (default: a100)"
    )


def add_base(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--base", required=True, metavar="REF", help="the branch that the change will join"
    )


def add_no_prune(parser: ArgumentParser) -> None:
    _add_negation(parser, "prune", "keep equivalent tests")


def add_no_reduce(parser: ArgumentParser) -> None:
    _add_negation(parser, "reduce", "leave workloads at full size")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")


def add_markdown(parser: ArgumentParser) -> None:
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the comment")


def add_budget(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=duration,
        metavar="DURATION",
        help="run the riskiest tests that fit (90s, 10m, 2h), and defer the others",
    )


def add_jobs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=count, metavar="N", help="cores to share among tests (default: all)"
    )


def add_shard(parser: ArgumentParser) -> None:
    parser.add_argument("--shard", metavar="K/N", help="take only the Kth of N shares, from 1")
    parser.add_argument(
        "--split", type=Path, metavar="FILE", help="the shares, as `fastci split` assigned them"
    )


def _add_negation(parser: ArgumentParser, setting: str, effect: str) -> None:
    parser.add_argument(
        f"--no-{setting}", dest=setting, action="store_false", default=None, help=effect
    )
