"""The `forestcoll` command."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, get_args

from forestcoll._baselines import double_binary_tree, ring
from forestcoll._msccl import LimitError, Runtime, to_msccl
from forestcoll._picture import to_svg
from forestcoll._schedule import HOP_LATENCY, Algorithm, Collective, Schedule
from forestcoll._solve import solve
from forestcoll._summary import comparison, summary
from forestcoll._topology import Node, Topology, TopologyError

__all__ = ["main"]

# Tried in place of an optimum that the runtime cannot load.
_FEWER_TREES = (1, 2, 3, 4, 6, 8)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        print(_run(_parser().parse_args(argv)), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except TopologyError as error:
        print(f"forestcoll: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="forestcoll", description="Generate a throughput-optimal schedule for a collective."
    )
    add = parser.add_argument
    add(
        "topology",
        metavar="TOPOLOGY",
        type=Path,
        help='a JSON file: {"compute": [...], "switches": [...], '
        '"links": [[source, target, GB/s], ...]}, with one link per direction',
    )
    add(
        "--collective", choices=get_args(Collective), default="allgather", help="default: allgather"
    )
    add("--gpus", metavar="A,B,...", help="the GPUs that take part (default: all)")
    add("--root", metavar="GPU", help="the root of a broadcast or reduce (default: the first GPU)")
    add("--relay", action="store_true", help="let the GPUs left out by --gpus forward data")
    add("--trees-per-root", metavar="K", type=int, help="cut each shard into K equal parts")
    add("--multicast", metavar="S,T,...", help="the switches that can copy and add data")
    add("--no-overlap", action="store_true", help="run the halves of an allreduce in turn")
    add("--algorithm", choices=get_args(Algorithm), default="forestcoll", help="or a baseline")
    add("--compare", action="store_true", help="time it beside the baselines, over message sizes")
    add(
        "--latency",
        metavar="US",
        type=float,
        default=HOP_LATENCY * 1e6,
        help="microseconds a hop, for --compare (default: %(default)g)",
    )
    add("--json", metavar="FILE", type=Path, help="write the schedule")
    add("--svg", metavar="FILE", type=Path, help="write a picture of the trees")
    add("--xml", metavar="FILE", type=Path, help="write an MSCCL program")
    add("--runtime", choices=get_args(Runtime), default="msccl", help="whose limits --xml keeps")
    add(
        "--in-place",
        action=argparse.BooleanOptionalAction,
        help="for --xml (default: as PyTorch calls it)",
    )
    return parser


def _run(options: argparse.Namespace) -> str:
    files = [options.topology, *filter(None, (options.json, options.svg, options.xml))]
    if len({file.resolve() for file in files}) < len(files):
        raise TopologyError("the topology and each output need a file of their own")
    if not 0 <= options.latency < inf:
        raise TopologyError(f"the latency cannot be {options.latency:g} microseconds")
    request = _Request(options)
    schedule = request.schedule(options.algorithm, options.trees_per_root)
    lines = []
    if options.xml:
        try:
            xml = to_msccl(schedule, options.runtime, in_place=options.in_place)
        except LimitError as error:
            count, schedule, xml = request.with_fewer_trees(error)
            lines.append(f"{error}; using --trees-per-root {count}")
        _write(options.xml, [xml])
        lines.append(f"the runtime uses {options.xml} for multiples of {schedule.chunks} elements")
    if options.json:
        _write(options.json, chain(schedule.json_pieces(), "\n"))
    if options.svg:
        _write(options.svg, [to_svg(schedule)])
    lines.append(summary(schedule))
    if options.compare and schedule.algbw:
        others = [name for name in get_args(Algorithm) if name != schedule.algorithm]
        rivals = [
            request.schedule(name)
            for name in others
            if name != "tree" or schedule.collective == "allreduce"
        ]
        lines.append(comparison([schedule, *rivals], options.latency / 1e6))
    return "\n".join(lines)


class _Request:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._topology = options, Topology.read(options.topology)
        # A file may name its nodes by number.
        self._named = {str(node): node for node in self._topology.switches + self._topology.compute}
        is_tuned = options.trees_per_root is not None or options.multicast
        if options.algorithm != "forestcoll" and is_tuned:
            raise TopologyError("a baseline takes neither --trees-per-root nor --multicast")
        if options.algorithm == "tree" and (options.collective != "allreduce" or options.root):
            raise TopologyError("binary trees need --collective allreduce, which has no root")

    def schedule(self, algorithm: Algorithm, trees_per_root: int | None = None) -> Schedule:
        options = self._options
        given: dict[str, Any] = {"gpus": self._nodes(options.gpus), "relay": options.relay}
        if algorithm == "tree":
            return double_binary_tree(self._topology, **given)
        given |= {
            "collective": options.collective,
            "root": self._named.get(options.root, options.root),
        }
        if algorithm == "ring":
            return ring(self._topology, **given)
        given |= {
            "multicast": self._nodes(options.multicast) or (),
            "overlap": not options.no_overlap,
        }
        return solve(self._topology, trees_per_root=trees_per_root, **given)

    def with_fewer_trees(self, error: LimitError) -> tuple[int, Schedule, str]:
        """Return the fastest schedule that the runtime can load, or else raise the error."""
        options = self._options
        if options.algorithm == "forestcoll" and not options.trees_per_root:
            schedules = {count: self.schedule("forestcoll", count) for count in _FEWER_TREES}
            for count, schedule in sorted(
                schedules.items(), key=lambda item: -(item[1].algbw or 0)
            ):
                with suppress(LimitError):
                    return (
                        count,
                        schedule,
                        to_msccl(schedule, options.runtime, in_place=options.in_place),
                    )
        raise error

    def _nodes(self, names: str | None) -> list[Node] | None:
        if names is None:
            return None
        return [self._named.get(name, name) for name in map(str.strip, names.split(","))]


def _write(path: Path, pieces: Iterable[str]) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    except BrokenPipeError:
        pass  # as with `--json /dev/stdout | head`; the other files are still wanted
    except OSError as error:
        raise TopologyError(f"cannot write {path}: {error.strerror}") from error
