"""Compares the tests that selectors pick with those that a fault breaks."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from drawing import Cache
from forked import Run, run_pytest

PEERS = {"testmon": "--testmon", "blast-radius": "--blast-radius"}


def record(options: argparse.Namespace) -> list[str]:
    """Returns the command with which FastCI plans."""
    os.environ["TESTMON_DATAFILE"] = str(options.cache / "testmon" / "data")
    if not (options.cache / "testmon-recorded").exists():
        (options.cache / "testmon").mkdir(exist_ok=True)
        for flag in PEERS.values():
            subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "pytest",
                    flag,
                    "--testmon-forceselect" if flag == "--testmon" else "-q",
                    *options.pytest_args,
                ],
                capture_output=True,
            )
        shutil.copytree(options.cache / "testmon", options.cache / "testmon-recorded")
    suite = ["--cluster=off", f"--store={options.cache}/store", "--", *options.pytest_args]
    subprocess.run(["fastci", "record", "--no-reduce", *suite], capture_output=True)
    return [
        "fastci",
        "plan",
        "--base=HEAD",
        "--no-prune",
        f"--json={options.cache}/plan.json",
        *suite,
    ]


def restore_testmon(options: argparse.Namespace) -> None:
    shutil.rmtree(options.cache / "testmon")
    shutil.copytree(options.cache / "testmon-recorded", options.cache / "testmon")


def peer_selection(options: argparse.Namespace, flag: str) -> dict:
    restore_testmon(options)
    flags = [flag, "--testmon-forceselect"] if flag == "--testmon" else [flag]
    return asdict(run_pytest([*flags, *options.pytest_args], runs=False, limit=120) or Run())


def own_selection(options: argparse.Namespace, plan: list[str]) -> Run:
    done = subprocess.run(plan, capture_output=True, text=True)
    if done.returncode:
        assert "there is no plan" in done.stderr, done.stderr
        return Run()
    tests = json.loads((options.cache / "plan.json").read_bytes())["tests"]
    return Run([test["id"] for test in tests if test["decision"] == "run"], collects=True)


def compare(options: argparse.Namespace, cache: Cache, clean: Run, judged: list) -> None:
    faults = [(fault, truth) for fault, truth in judged if truth]
    plan, rows = record(options), []
    for fault, truth in faults:
        with fault.applied(Path()):
            picks = {
                name: Run(
                    **cache.get_or(
                        f"{name} {fault}", lambda flag=flag: peer_selection(options, flag)
                    )
                )
                for name, flag in PEERS.items()
            }
            picks["FastCI"] = own_selection(options, plan)
        row = {}  # the seconds that each selected, or None for a miss
        for name, pick in picks.items():
            is_right = not pick.collects or (
                truth.collects and set(truth.failed) <= set(pick.selected)
            )
            seconds = sum(clean.seconds.get(test, 0) for test in pick.selected) * truth.collects
            row[name] = round(seconds, 3) if is_right else None
        row["broken"] = round(sum(clean.seconds.get(test, 0) for test in truth.failed), 3)
        rows.append(row)
        print(str(fault)[:110], row, flush=True)

    whole = sum(clean.seconds.values())
    print(f"\n{len(rows)} faults; {sum(not run.collects for _, run in faults)} break an import")
    for name in ("FastCI", *PEERS):
        right = [row for row in rows if row[name] is not None]
        theirs, ours, least = (
            sum(row[each] or 0 for row in right) for each in (name, "FastCI", "broken")
        )
        print(
            f"{name:13} misses {len(rows) - len(right):3}; on the others it selects",
            f"{theirs:7.1f} s ({theirs / whole / len(right):.0%} of the suite),",
            f"and FastCI {ours:7.1f} s, or {ours / theirs:.2f} of that;",
            f"the broken tests alone take {least / theirs:.2f}",
        )
