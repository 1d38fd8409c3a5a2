"""Compares what CUDA's kernels accept with what the simulated ones do, and writes their table.

python benchmarks/cuda_checks gather calls.pt
python benchmarks/cuda_checks/driver.py python benchmarks/cuda_checks observe calls.pt real.json
fastci sim --gpus 2 -- python benchmarks/cuda_checks observe calls.pt simulated.json
python benchmarks/cuda_checks compare real.json simulated.json
python benchmarks/cuda_checks table real.json ...      # one for each version of torch

The second line needs a CUDA build of torch. On two real GPUs, leave `driver.py` out. The first
needs expecttest and hypothesis.
"""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path

import table


def gather(path):
    import calls
    import torch

    torch.save(calls.gather(), path, pickle_protocol=4)


def observe(calls_path, path):
    import observing
    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False
    calls = torch.load(calls_path, weights_only=False)
    seen = {
        "version": torch.__version__,
        "kernels": observing.operators_with("CUDA"),
        "only on the CPU": observing.operators_with("CPU", without="CUDA"),
        **{device: observing.observe(calls, device) for device in ("cuda", "cpu")},
    }
    path.write_text(json.dumps(seen))


def compare(real_path, simulated_path):
    real, simulated = (json.loads(path.read_text()) for path in (real_path, simulated_path))
    counts = {kind: Counter() for kind in ("type", "mixed", "device", "deterministic")}
    for operator, outcomes in real["cuda"].items():
        for label, pairs in table.paired(outcomes, simulated["cuda"][operator]).items():
            differing = [p for p in pairs if table.is_error(p[0]) != table.is_error(p[1])]
            verdict = "agree"
            if differing:
                theirs, ours = differing[0]
                verdict = "too lax" if table.is_error(theirs) else "too strict"
                print(f"{verdict}: {operator}, {label}: {theirs!s:.100} | {ours!s:.100}")
            counts[label.split()[0]][verdict] += 1
    print(f"real: torch {real['version']}, simulated: torch {simulated['version']}")
    for kind, count in counts.items():
        print(f"{kind}: {dict(count)} of {count.total()}, {count['agree'] / count.total():.1%}")


def write_table(*paths):
    table.PATH.write_text(table.source([json.loads(path.read_text()) for path in paths]))


if __name__ == "__main__":
    verbs = {"gather": gather, "observe": observe, "compare": compare, "table": write_table}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    verbs[arguments.verb](*arguments.files)
