"""Times ForestColl's solver, and compares its throughput and depth with the authors' generator."""

import argparse
import json
import random
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import networkx

from cluster_model.topology import Design, dgx_a100
from forestcoll import Topology, solve


def timed(function: Callable[[], Any], runs: int) -> tuple[Any, float]:
    """Return the result, and the median CPU time."""
    seconds = []
    for _ in range(runs):
        started = time.process_time()
        result = function()
        seconds.append(time.process_time() - started)
    return result, statistics.median(seconds)


def by_reference(topology: Topology) -> tuple[float, int, float]:
    """Return the reference's algbw, depth and CPU time."""
    from pipeline_allgather import optimal_pipeline_spanning_trees

    graph = networkx.DiGraph()
    for link, rate in topology.links.items():
        graph.add_edge(*link, capacity=int(rate) if rate.denominator == 1 else float(rate))
    gpus = set(topology.compute)
    ((load, count), (trees, _)), seconds = timed(
        lambda: optimal_pipeline_spanning_trees(graph, gpus), 1
    )
    depth = max(
        networkx.dag_longest_path_length(
            networkx.DiGraph((path[0][0], path[-1][1]) for path in paths)
        )
        for paths in trees.values()
    )
    return len(gpus) * count / load, depth, seconds


def cases(file: Path, has_reference: bool) -> None:
    """A case is a topology with known figures, among them the reference's from an earlier run."""
    print("| Case | GPUs | ms | Reference, s | Ratio | Depth | Reference's |")
    for name, case in json.loads(file.read_text(encoding="utf-8")).items():
        topology = Topology(case["compute"], case["switches"], case["links"])
        schedule, seconds = timed(partial(solve, topology), 9)
        assert schedule.algbw == Fraction(case["allgather_algbw"]), name
        for count, algbw in case.get("fixed_k_algbw", {}).items():
            assert solve(topology, trees_per_root=int(count)).algbw == Fraction(algbw), name
        if algbw := case.get("allreduce_lp_algbw"):
            assert abs(solve(topology, "allreduce").algbw - algbw) < 1e-6, name
        depth, theirs = case.get("reference_max_depth"), case.get("reference_cpu_s")
        if has_reference and theirs:
            _, depth, theirs = by_reference(topology)
        peer = f"{theirs:.2f} | {theirs / seconds:.0f}" if theirs else "| "
        own = f"{name} | {len(schedule.gpus)} | {seconds * 1e3:.1f}"
        print(f"| {own} | {peer} | {schedule.depth} | {depth or ''} |")


def random_graph(seed: int) -> Topology:
    rng = random.Random(seed)
    gpus = [f"g{index}" for index in range(rng.randint(4, 8))]
    switches = [f"s{index}" for index in range(rng.randint(0, 4))]
    nodes, links = gpus + switches, []
    for cycle in range(rng.randint(4, 9)):
        stops = rng.sample(
            nodes, rng.randint(2, 5 if len(nodes) > 4 else 4) if cycle else len(nodes)
        )
        rate = rng.randint(1, 12)
        links += [(*link, rate) for link in pairwise([*stops, stops[0]])]
    return Topology(gpus, switches, links)


def random_graphs(count: int) -> None:
    depths: Counter[str] = Counter()
    for seed in range(count):
        schedule = solve(topology := random_graph(seed))
        algbw, depth, _ = by_reference(topology)
        assert abs(schedule.algbw - algbw) < 1e-6, seed
        depths[
            "shallower"
            if schedule.depth < depth
            else "deeper"
            if schedule.depth > depth
            else "as deep"
        ] += 1
    print(f"{count} random graphs have the reference's algbw; trees: {dict(depths)}")


def with_slow_nic(topology: Topology) -> Topology:
    nic = set(min(topology.links, key=topology.links.__getitem__))
    links = [
        (*link, rate / 2 if set(link) == nic else rate) for link, rate in topology.links.items()
    ]
    return Topology(topology.compute, topology.switches, links)


def first_of_each(servers: int) -> Topology:
    whole = Design(servers=servers, network="clos").build()
    others = set(whole.compute).difference(whole.compute[::8])
    links = [(*link, rate) for link, rate in whole.links.items() if others.isdisjoint(link)]
    return Topology(whole.compute[::8], whole.switches, links)


def large() -> None:
    torus = networkx.grid_2d_graph(16, 16, periodic=True)
    networkx.set_edge_attributes(torus, 25, "bandwidth")
    networks = {
        "512 DGX A100": lambda: dgx_a100(512),
        "256 MI250 boxes": lambda: Design(server="mi250", servers=256).build(),
        "512 DGX H100 on rails": lambda: Design(
            server="dgx-h100", servers=512, network="rail"
        ).build(),
        "32 DGX A100, one NIC at half speed": lambda: with_slow_nic(dgx_a100(32)),
        "One GPU of each of 125 DGX A100 on a Clos": lambda: first_of_each(125),
        "16 x 16 torus": lambda: Topology.from_networkx(torus),
    }
    print("| Network | GPUs | s | Depth | Peak MB so far |")
    for name, build in networks.items():
        schedule, seconds = timed(partial(solve, build()), 3)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"| {name} | {len(schedule.gpus)} | {seconds:.2f} | {schedule.depth} | {peak} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="a JSON file of cases")
    parser.add_argument("--reference", help="a checkout of github.com/liangyuRain/ForestColl")
    parser.add_argument(
        "--random", type=int, default=0, help="graphs to compare with the reference"
    )
    parser.add_argument("--large", action="store_true", help="time networks of up to 4,096 GPUs")
    options = parser.parse_args()
    if options.reference:
        sys.path.append(options.reference)
    elif options.random:
        parser.error("--random needs --reference")
    if options.large:
        large()
    if options.cases:
        cases(options.cases, bool(options.reference))
    if options.random:
        random_graphs(options.random)


if __name__ == "__main__":
    main()
