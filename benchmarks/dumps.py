"""Times `fastci diagnose` on generated Flight Recorder dumps of a large job with one stuck rank.

The job has tensor-parallel groups of 8, data-parallel groups across them, and the world. Beside it
stands the time to merely unpickle the same files, which any analyser must spend.
"""

import argparse
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STACK = [
    {"name": "call", "filename": "/env/site-packages/torch/distributed/c10d_logger.py", "line": 83},
    *({"name": "step", "filename": "/job/train.py", "line": line} for line in range(10, 30)),
]


def write(folder, ranks, entries, culprit):
    spelt = {"0": str(list(range(ranks)))}
    for rank in range(ranks):
        tensor, data = str(1 + rank // 8), str(1 + ranks + rank % 8)
        if tensor not in spelt:
            spelt[tensor] = str(list(range(rank, rank + 8)))
        if data not in spelt:
            spelt[data] = str(list(range(rank, ranks, 8)))
        # In the last step the culprit's server stalls first, then its rails, then the world.
        stalls_at = 0 if rank // 8 == culprit // 8 else 1
        names = (tensor, data, "0")
        issued = entries - 3 + (0 if rank == culprit else stalls_at + 1)
        records = [
            entry(index, names[index % 3], done=index < entries - 3 + stalls_at)
            for index in range(issued)
        ]
        config = {name: {"name": name, "desc": "", "ranks": spelt[name]} for name in names}
        dump = {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": records}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump, protocol=2))


def entry(index, group, done):
    return {
        "frames": STACK[:],
        "record_id": index,
        "pg_id": (index + 1) % 3,
        "process_group": (group, "undefined"),
        "thread_name": "python",
        "thread_id": "140298086878080",
        "collective_seq_id": index // 3 + 1,
        "p2p_seq_id": 0,
        "op_id": index // 3 + 1,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": 10**18 + index,
        "input_sizes": [[2048, 1, 5120]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [[2048, 1, 5120]],
        "output_dtypes": ["BFloat16"],
        "state": "completed" if done else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": 10**18 + index + 1 if done else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_000, help="a multiple of 8")
    parser.add_argument("--entries", type=int, default=30, help="for each rank; a multiple of 3")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, report, culprit = Path(scratch, "dumps"), Path(scratch, "out"), given.ranks // 3
        folder.mkdir()
        write(folder, given.ranks, given.entries, culprit)
        started = time.process_time()
        for path in folder.iterdir():
            pickle.loads(path.read_bytes())
        floor, started = time.process_time() - started, time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fastci_action", "diagnose", folder, "--json", report],
            stdout=subprocess.DEVNULL,
        )
        wall, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        assert [each["ranks"] for each in json.loads(report.read_text())["diagnoses"]] == [
            [culprit]
        ]
        size, cpu = sum(path.stat().st_size for path in folder.iterdir()), sum(used[:2])
    print(
        f"{size / 1e6:.0f} MB in {wall:.1f} s, {cpu:.1f} s of CPU ({cpu / floor:.1f} times "
        f"unpickling), with {used.ru_maxrss / 1e3:.0f} MB of memory"
    )


if __name__ == "__main__":
    main()
