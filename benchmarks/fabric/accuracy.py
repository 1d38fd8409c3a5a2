"""Simulated NCCL times beside measured ones, with no fit and with every other size held out."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from cluster_model.fabric import Calibration, Call, Fabric
from cluster_model.topology import Design

# The providers' nominal rates. All others are DGX servers as they come.
NICS = {"AWS p4de A100 EFA": "50 Gb/s", "GCP a3-mega H100": "200 Gb/s"}
# 59 us, among neighbours of 22 to 25.
OUTLIER = ("4 of 8xH100 NVSwitch", "all_gather", "8192")
FEWEST_TO_FIT = 10


def sweeps(file):
    """For each system, group and collective: pairs of a simulated timing and measured seconds."""
    found, fabrics = defaultdict(list), {}
    for row in csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()):
        system, operation = row["system"], row["collective"]
        if (system, operation, row["bytes"]) == OUTLIER:
            continue
        gpus, nodes, size = int(row["gpus"]), int(row["nodes"]), int(row["bytes"])
        if (system, nodes) not in fabrics:
            server = "dgx-h100" if "H100" in system else "dgx-a100"
            fabrics[system, nodes] = Fabric(Design(server, nodes, nic=NICS.get(system)).build())
        if row["time_us"]:
            measured = float(row["time_us"]) / 1e6
        else:
            passes = 2 if operation == "all_reduce" else 1
            measured = size * passes * (gpus - 1) / gpus / float(row["busbw"]) / 1e9
        group = [8 * node + slot for node in range(nodes) for slot in range(gpus // nodes)]
        timing = fabrics[system, nodes].timing(Call(operation, group, size, algorithm="nccl"))
        found[f"{system}, {gpus} GPUs, {operation}"].append((timing, measured))
    return found


def errors(calibration, samples):
    return [abs(calibration.seconds(timing) / measured - 1) for timing, measured in samples]


def summary(values):
    return f"{np.median(values):.1%} | {max(values):.0%}" if values else "|"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds nccl_measured.csv")
    print("| Sweep | Sizes | No fit: median | worst | Held out: median | worst | Factors |")
    raw, held_out, short = [], [], []
    for name, samples in sweeps(parser.parse_args().data / "nccl_measured.csv").items():
        own = errors(Calibration(), samples)
        if len(samples) < FEWEST_TO_FIT:
            short += own
            continue
        halves = samples[::2], samples[1::2]
        held = [*errors(Calibration.fit(halves[0]), halves[1])]
        held += errors(Calibration.fit(halves[1]), halves[0])
        factors = ", ".join(f"{factor:.2f}" for factor in Calibration.fit(samples))
        print(f"| {name} | {len(samples)} | {summary(own)} | {summary(held)} | {factors} |")
        raw, held_out = raw + own, held_out + held
    print(f"| All of these | {len(raw)} | {summary(raw)} | {summary(held_out)} | |")
    print(f"| Sweeps too short to fit | {len(short)} | {summary(short)} | | | |")


if __name__ == "__main__":
    main()
