"""C4P beside ECMP: ring allreduce as a share of the ideal, and training throughput. Simulated.

A job's ideal is networkx's maximum flow from each of its servers to the next, as if it were alone.
"""

import math
from itertools import pairwise

import networkx
import numpy as np

from cluster_model.fabric import Call, Ecmp, Fabric, Latency
from cluster_model.topology import Design
from cluster_model.training import Training, Workload

GPUS, SERVERS, SEEDS, TRAINING_SEEDS = 128, 16, 50, 20
FABRICS = {
    "Leaf-spine": Design(network="leaf-spine", switch_ports=16),
    "Fat-tree, dual-port": Design(network="fat-tree", switch_ports=16, dual_port=True),
}
FAULTS = {"none": 1, "at half speed": 2, "cut": math.inf}
UPLINK = ("leaf0", "spine0")
MODELS = {
    "7B, sharded": {"parameters": 7e9, "sharded": True},
    "22B, 8 tensor": {"parameters": 22e9, "tensor": 8},
    "175B, 8 tensor, 8 pipeline": {"parameters": 175e9, "tensor": 8, "pipeline": 8},
}


def ideal_seconds(topology, slowdown, servers):
    graph = networkx.DiGraph()
    for link, rate in topology.links.items():
        a, b = (node.partition(".")[0] for node in link)
        rate = float(rate) / (slowdown if set(link) == set(UPLINK) else 1)
        if a != b:
            graph.add_edge(a, b, capacity=rate + graph.get_edge_data(a, b, {}).get("capacity", 0))
    hops = pairwise(f"b{server}" for server in [*servers, servers[0]])
    busbw = min(networkx.maximum_flow_value(graph, *hop) for hop in hops)
    return 2 * (1 - 1 / (8 * len(servers))) / busbw


def allreduce(design, count, slowdown):
    topology = design.build(GPUS)
    fabric = Fabric(topology, latency=Latency(0, 0, 0))
    fabric.slow_link(*UPLINK, slowdown)
    placed = [range(job, SERVERS, count) for job in range(count)]
    groups = [[8 * server + slot for server in servers for slot in range(8)] for servers in placed]
    jobs = [[Call("all_reduce", group, 1e9, algorithm="ring")] for group in groups]
    ideal = np.array([ideal_seconds(topology, slowdown, servers) for servers in placed])

    def shares(ecmp):
        return ideal / np.ravel(fabric.run(jobs, ecmp=ecmp).ends)

    cells = [f"{shares(None).min():.1%}"]
    for connections in (1, 4):
        means = [shares(Ecmp(seed, connections)).mean() for seed in range(SEEDS)]
        cells.append(f"{np.mean(means):.0%} ({min(means):.0%} to {max(means):.0%})")
    return cells


def training(model, batch_tokens):
    design = Design(network="leaf-spine", switch_ports=32, dual_port=True)
    job = Training(design, Workload(GPUS, tokens=1e12, batch_tokens=batch_tokens, **model))
    planned = job.estimate("ring")
    cells = [f"{(planned.data_s + planned.pipeline_s) / planned.step_s:.1%}"]
    for connections in (1, 4):
        hashes = (Ecmp(seed, connections) for seed in range(TRAINING_SEEDS))
        step = np.mean([job.estimate("ring", hashing).step_s for hashing in hashes])
        cells.append(f"{step / planned.step_s - 1:+.1%}")
    return cells


def main():
    print("| Fabric | Jobs | Faulty uplink | C4P, worst job | ECMP | ECMP, 4 connections |")
    for name, design in FABRICS.items():
        for count in (1, 8):
            for fault, slowdown in FAULTS.items():
                print("", name, count, fault, *allreduce(design, count, slowdown), "", sep=" | ")
    print("| Model | Tokens a step | Network time | Over ECMP | Over ECMP, 4 connections |")
    for name, model in MODELS.items():
        for batch_tokens in (2**19, 2**22):
            print("", name, f"{batch_tokens:,}", *training(model, batch_tokens), "", sep=" | ")


if __name__ == "__main__":
    main()
