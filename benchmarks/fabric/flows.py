"""The flow simulator beside SimGrid on random networks, and its cost on 16,000 GPUs.

SimGrid runs under another interpreter, such as Debian's with python3-simgrid.
"""

import argparse
import json
import random
import subprocess
import sys
import time

CASES, LINKS, FLOWS = 20, 30, 100
# Plain max-min sharing, with none of SimGrid's corrections for TCP.
OPTIONS = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0"]


def case(seed):
    """GB/s of each link, and each flow's start, GB and links."""
    rng = random.Random(seed)
    rates = [rng.choice([2.5, 12.5, 25, 300]) for _ in range(LINKS)]
    return rates, [
        (rng.uniform(0, 3), rng.randint(1, 20), rng.sample(range(LINKS), rng.randint(1, 5)))
        for _ in range(FLOWS)
    ]


def by_simgrid(seed):
    import simgrid

    rates, flows = case(seed)
    engine = simgrid.Engine(["flows", "--log=root.thres:error", *(f"--cfg={o}" for o in OPTIONS)])
    zone = simgrid.NetZone.create_full_zone("zone")
    links = [zone.create_link(f"l{index}", rate * 1e9).seal() for index, rate in enumerate(rates)]
    ends, hosts = {}, []
    for index, (_, _, used) in enumerate(flows):
        hosts.append([zone.create_host(f"{end}{index}", 1).seal() for end in "ab"])
        route = [simgrid.LinkInRoute(links[link]) for link in used]
        zone.add_route(*(host.netpoint for host in hosts[-1]), None, None, route, False)
    zone.seal()

    def send(index):
        start, gigabytes, _ = flows[index]
        simgrid.this_actor.sleep_for(start)
        simgrid.Comm.sendto(*hosts[index], gigabytes * 10**9)
        ends[index] = simgrid.Engine.clock

    for index, (sender, _) in enumerate(hosts):
        simgrid.Actor.create(f"f{index}", sender, send, index)
    engine.run()
    return [ends[index] for index in range(FLOWS)]


def by_fabric(seed):
    import numpy as np

    from cluster_model.fabric._sharing import Stage, Stream, finish_times

    rates, flows = case(seed)
    jobs = [
        [Stage(start), Stage(gigabytes, Stream(np.array(used), np.ones(len(used))))]
        for start, gigabytes, used in flows
    ]
    return [end for _, end in finish_times(np.array(rates), jobs)]


def at_scale():
    from cluster_model.fabric import Fabric
    from cluster_model.topology import load

    cpu, wall = time.process_time(), time.monotonic()
    timing = Fabric(load("fat-tree", 16_000)).seconds(
        "all_reduce", range(16_000), 1e10, None, "ring"
    )
    cpu, wall = time.process_time() - cpu, time.monotonic() - wall
    print(f"10 GB on 16,000 GPUs: {timing:.3f} s simulated, in {wall:.1f} s ({cpu:.1f} s of CPU)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simgrid-python", default="/usr/bin/python3")
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return json.dump(by_simgrid(arguments.seed), sys.stdout)
    worst = 0
    for seed in range(CASES):
        command = [arguments.simgrid_python, __file__, f"--seed={seed}"]
        pairs = zip(
            by_fabric(seed),
            json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL)),
            strict=True,
        )
        worst = max(worst, *(abs(ours / theirs - 1) for ours, theirs in pairs))
    print(f"{CASES * FLOWS:,} flows end within {worst:.1e} of SimGrid's times")
    return at_scale()


if __name__ == "__main__":
    main()
