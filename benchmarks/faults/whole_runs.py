"""Times `fastci run`, with every stage on, and `pytest --testmon` as a user runs them."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path
from statistics import mean, median

from drawing import Cache
from forked import Run


def compare(options: argparse.Namespace, cache: Cache, clean: Run, judged: list) -> None:
    recorded, state = options.cache / "recorded", options.cache / "state"
    os.environ["TESTMON_DATAFILE"] = str(state / "testmon")
    suite = [f"--store={state}/store", "--", *options.pytest_args]
    report = state / "report.json"
    commands = {"FastCI": ["fastci", "run", "--base=HEAD", f"--json={report}"]}
    commands["FastCI"] += [*options.run_args, *suite]
    if not options.no_peer:
        flags = ["--testmon", "--testmon-forceselect", "--tb=no"]
        commands["testmon"] = [sys.executable, "-m", "pytest", *flags, *options.pytest_args]
    if not recorded.exists():
        state.mkdir(exist_ok=True)
        for command in ["fastci", "record", *suite], *list(commands.values())[1:]:
            subprocess.run(command, capture_output=True)
        state.rename(recorded)

    rows = []
    for fault, truth in judged:
        if not truth and options.no_peer:
            continue
        shutil.rmtree(state, ignore_errors=True)
        shutil.copytree(recorded, state)  # so that no run learns from the one before
        row = {"breaks": bool(truth)}
        with fault.applied(Path()):
            for name, command in commands.items():
                start = time.monotonic()
                status = subprocess.run(command, capture_output=True).returncode
                row[name] = round(time.monotonic() - start, 2)
                row[f"{name} fails"] = status not in (0, 5)
        ours = json.loads(report.read_bytes())
        row["bets"] = any(t["decision"] == "pruned" or t["workload"] for t in ours["tests"])
        if truth and truth.failed and ours["first_failure_seconds"] is not None:
            before = takewhile(truth.failed[0].__ne__, truth.seconds)
            full = sum(truth.seconds[test] for test in (*before, truth.failed[0]))
            row["first failure"] = round(ours["first_failure_seconds"] / full, 3)
        rows.append(row)
        print(str(fault)[:110], row, flush=True)

    breaking, harmless = ([row for row in rows if row["breaks"] is each] for each in (True, False))
    print(f"\nThe suite's tests take {sum(clean.seconds.values()):.1f} s")
    print(f"{len(breaking)} faults break it; {sum(r['bets'] for r in breaking)} pruned or shrunk")
    for name in commands:
        missed = sum(not row[f"{name} fails"] for row in breaking)
        print(f"{name:8} passes {missed} of them, in {mean(r[name] for r in breaking):.1f} s")
        if harmless:
            print(f"{'':8} takes {mean(r[name] for r in harmless):.1f} s on {len(harmless)} others")
    ratios = [row["first failure"] for row in rows if "first failure" in row]
    print(f"The first failure comes at {median(ratios):.2f} of the full suite's, in the median")
