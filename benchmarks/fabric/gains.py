"""ForestColl's simulated gain on two servers: over ring, tree and MultiTree, and in training."""

import multitree

from cluster_model.fabric import Fabric
from cluster_model.topology import load
from cluster_model.training import Training, Workload
from forestcoll import solve

SYSTEMS = {"dgx-a100": 16, "mi250": 32}
COLLECTIVES = [("all_gather", "ring"), ("all_reduce", "ring"), ("all_reduce", "tree")]
SIZES = {"1 MiB": 2**20, "1 GiB": 2**30}


def gains(name, gpus):
    topology = load(name, gpus)
    fabric = Fabric(topology)
    for operation, baseline in COLLECTIVES:
        for label, size in SIZES.items():
            theirs, ours = (
                fabric.seconds(operation, range(gpus), size, algorithm=algorithm)
                for algorithm in (baseline, "forestcoll")
            )
            yield f"{operation} of {label}, over the {baseline}", theirs / ours
    ratio = solve(topology).algbw / multitree.allgather_algbw(topology)
    yield "all_gather at full pipeline, over MultiTree", float(ratio)
    for tokens, overlap in ((1024, 0), (1024, 1), (2048, 0), (2048, 1)):
        batch = {"batch_tokens": gpus * tokens, "sequence": tokens}
        job = Training(topology, Workload(gpus, 70e9, 1e12, sharded=True, overlap=overlap, **batch))
        ratio = job.estimate("ring").step_s / job.estimate("forestcoll").step_s
        yield f"Training, {tokens:,} tokens a GPU, {'full' if overlap else 'no'} overlap", ratio


def main():
    columns = [dict(gains(*system)) for system in SYSTEMS.items()]
    print("| Gain in throughput", *SYSTEMS, "", sep=" | ")
    for row in columns[0]:
        print(f"| {row}", *(f"{column[row] - 1:+.0%}" for column in columns), "", sep=" | ")


if __name__ == "__main__":
    main()
