"""How soon after the last rank blocks the hub gives its verdict, over the tests' faulty jobs.

python benchmarks/verdict_latency.py
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from cluster_model import DEVICES_PATH, Cluster, Fault, prepare
from cluster_model._world.watchdog import Watchdog
from fastci_action.project.environment import injected

JOBS = Path(__file__).parent.parent / "tests" / "cluster_model" / "jobs"


def main() -> None:
    delays, abort = {}, Watchdog.abort

    def timed(watchdog: Watchdog, fault: Fault) -> None:
        abort(watchdog, fault)
        # `at` is when the ranks first all stood still, so any running ahead is counted too.
        delays[fault.session] = time.monotonic() - fault.at

    Watchdog.abort = timed
    prepare(sys.executable, os.environ)
    with Cluster(4, JOBS) as cluster:
        environment = injected(os.environ, DEVICES_PATH) | cluster.environment
        command = [sys.executable, "-B", "scenarios.py", "faults", "public_bugs"]
        subprocess.run(command, cwd=JOBS, env=environment, capture_output=True, check=True)
    print(f"{len(delays)} verdicts, median {statistics.median(delays.values()) * 1000:.0f} ms")
    for name in sorted(delays, key=delays.get, reverse=True)[:5]:
        print(f"{delays[name] * 1000:5.0f} ms  {name}")


if __name__ == "__main__":
    main()
