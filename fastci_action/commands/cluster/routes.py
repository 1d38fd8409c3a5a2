"""Compare C4P with ECMP hashing, on jobs that each run a ring allreduce."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from cluster_model.fabric import Call, Fabric, Latency, Run
from cluster_model.topology import Design
from fastci_action.commands.cluster._network import add_hashing, cluster_of, hashings
from fastci_action.commands.cluster._text import count, number, show
from fastci_action.errors import UserError
from fastci_action.support.text import plural

_MOST_POINTS = 600


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=count, default=1, metavar="N", help="that take servers in turn (default: 1)")
    add("--cut", nargs=2, action="append", default=[], metavar="NODE", help="as: leaf0 spine0")
    add(
        "--slow",
        nargs=3,
        action="append",
        default=[],
        metavar=("NODE", "NODE", "FACTOR"),
        help="make a link so many times slower",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the load of the links, as SVG")
    add_hashing(parser, seeds=20)


def answer(arguments: Namespace) -> dict[str, object]:
    fabric = _fabric(arguments)
    each, gpus = fabric.gpus_per_server, range(arguments.gpus)
    if (servers := math.ceil(len(gpus) / each)) < 2 * arguments.jobs:
        raise UserError(
            f"a job needs two servers to use the network, and there are {servers} "
            f"for {plural(arguments.jobs, 'job')}"
        )
    groups = [
        [gpu for gpu in gpus if gpu // each % arguments.jobs == job]
        for job in range(arguments.jobs)
    ]
    jobs = [[Call("all_reduce", group, 1e9, algorithm="ring")] for group in groups]

    def busbw(run: Run) -> float:
        ends = zip(groups, run.ends, strict=True)
        return fmean(2 * (1 - 1 / len(group)) / seconds for group, (seconds,) in ends)

    hashed = [fabric.run(jobs, ecmp=hashing) for hashing in hashings(arguments)]
    planned = fabric.run(jobs)
    ranked = sorted(hashed, key=busbw)
    runs = {
        "C4P": planned,
        "ECMP, best seed": ranked[-1],
        "ECMP, median": ranked[len(ranked) // 2],
        "ECMP, worst seed": ranked[0],
    }
    show(
        f"Simulated: {plural(len(jobs), 'ring allreduce')} on {len(gpus):,} GPUs, "
        f"and {plural(len(hashed), 'hash seed')}",
        [
            (name, f"{busbw(run):,.1f} GB/s", f"{busbw(run) / busbw(planned):.0%}")
            for name, run in runs.items()
        ],
        ("Mean bus bandwidth", "Of C4P's"),
    )
    if arguments.plot:
        arguments.plot.parent.mkdir(parents=True, exist_ok=True)
        picture = _plot({name: runs[name] for name in ("ECMP, median", "C4P")}, planned.seconds)
        arguments.plot.write_text(picture, encoding="utf-8")
    return {"simulated": True, "c4p_busbw": busbw(planned), "ecmp_busbw": [*map(busbw, hashed)]}


def _fabric(arguments: Namespace) -> Fabric:
    cluster = cluster_of(arguments)
    topology = cluster.build(arguments.gpus) if isinstance(cluster, Design) else cluster
    fabric = Fabric(topology, latency=Latency(0, 0, 0))  # as for a very large buffer
    nodes = {str(node): node for node in topology.compute + topology.switches}
    try:
        faults = [(a, b, number(factor)) for a, b, factor in arguments.slow]
    except ArgumentTypeError as error:
        raise UserError(f"--slow: {error}") from error
    for a, b, factor in faults + [(a, b, math.inf) for a, b in arguments.cut]:
        fabric.slow_link(nodes.get(a, a), nodes.get(b, b), factor)
    return fabric


def _plot(runs: Mapping[str, Run], seconds: float) -> str:
    """Load is what a link would need, of its capacity, for all jobs to end within `seconds`."""
    import jinja2

    curves = {}
    for name, run in runs.items():
        loads = sorted((busy / seconds for busy in run.busy.values()), reverse=True)
        curves[name] = loads[:: math.ceil(len(loads) / _MOST_POINTS)]
    source = Path(__file__).with_name("link_load.svg.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    top = math.ceil(max(curve[0] for curve in curves.values()) + 0.01)
    return environment.from_string(source).render(curves=curves, top=top, links=len(loads))
