"""The `forestcoll` command."""

import argparse
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import get_args

from forestcoll._group import decimal
from forestcoll._schedule import REDUCTIONS, Collective, Phase, Schedule
from forestcoll._solve import solve
from forestcoll._topology import Topology, TopologyError

__all__ = ["main"]

_NAMES_SHOWN = 4


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        schedule = _schedule(options)
        if options.json:
            options.json.write_text(schedule.to_json() + "\n", encoding="utf-8")
    except TopologyError as error:
        return _refuse(str(error))
    except OSError as error:
        return _refuse(f"cannot write {options.json}: {error.strerror}")
    except KeyboardInterrupt:
        return 130
    print(_summary(schedule))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="forestcoll", description="Generate a throughput-optimal schedule for a collective."
    )
    add = parser.add_argument
    add(
        "topology",
        metavar="TOPOLOGY",
        help='a JSON file: {"compute": [...], "switches": [...], '
        '"links": [[source, target, GB/s], ...]}, with one link per direction',
    )
    add(
        "--collective", choices=get_args(Collective), default="allgather", help="default: allgather"
    )
    add("--gpus", metavar="A,B,...", help="the GPUs that take part (default: all)")
    add("--root", metavar="GPU", help="the root of a broadcast or reduce (default: the first GPU)")
    add("--relay", action="store_true", help="let the GPUs left out by --gpus forward data")
    add("--no-overlap", action="store_true")
    add("--json", metavar="FILE", type=Path, help="write the schedule to this file")
    return parser


def _schedule(options: argparse.Namespace) -> Schedule:
    topology = Topology.read(options.topology)
    # A file may name its GPUs by number.
    named = {str(gpu): gpu for gpu in topology.compute}
    gpus = None
    if options.gpus is not None:
        gpus = [named.get(name, name) for name in map(str.strip, options.gpus.split(","))]
    root = named.get(options.root, options.root)
    return solve(
        topology,
        options.collective,
        gpus=gpus,
        root=root,
        relay=options.relay,
        overlap=not options.no_overlap,
    )


def _refuse(message: str) -> int:
    print(f"forestcoll: {message}", file=sys.stderr)
    return 2


def _summary(schedule: Schedule) -> str:
    if schedule.algbw is None:
        return f"{schedule.collective} on 1 GPU: no data moves"
    trees = sum(len(phase.trees) for phase in schedule.phases)
    headline = (
        f"{schedule.collective} on {len(schedule.gpus)} GPUs: algbw {_rate(schedule.algbw)}, "
        f"{trees} {'tree' if trees == 1 else 'trees'}, depth {schedule.depth}"
    )
    return "\n".join([headline, *(line for phase in schedule.phases for line in _proof(phase))])


def _proof(phase: Phase) -> list[str]:
    if not (cut := phase.bottleneck):
        return []
    links = [f"{link[0]} -> {link[1]} ({decimal(rate)})" for link, rate in cut.links.items()]
    verb = "leave" if phase.collective in REDUCTIONS else "enter"
    return [
        f"{phase.collective} bottleneck: {'all' if cut.share == 1 else cut.share} of the data "
        f"must {verb} {{{_abridged(cut.nodes)}}} at {_rate(cut.bandwidth)}",
        f"  over {_abridged(links)}",
    ]


def _rate(value: Fraction) -> str:
    rounded = decimal(value)
    return f"{rounded} GB/s" + ("" if Fraction(rounded) == value else f" (exactly {value})")


def _abridged(items: Sequence[object]) -> str:
    shown = ", ".join(map(str, items[:_NAMES_SHOWN]))
    return shown + (f" and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else "")
