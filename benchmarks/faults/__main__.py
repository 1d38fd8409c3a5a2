"""Seeds faults in a project, and compares what selectors pick with what a full run finds broken.

Run it at the root of a clean git checkout, on Python 3.12 or later, with coverage,
pytest-testmon, pytest-blast-radius and `fastci` installed. Full runs are kept in --cache.
"""

import argparse
import importlib
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from forked import Run, run_pytest

from fastci_action.replay.mutations import KINDS, Fault, faults_on

PEERS = {"testmon": "--testmon", "blast-radius": "--blast-radius"}
COVERAGE = "[run]\npatch = subprocess, fork, _exit\nsigterm = true\nparallel = true\n"


class Cache(dict):
    def __init__(self, file: Path) -> None:
        self._file = file
        if file.exists():
            self.update(json.loads(line) for line in file.read_text().splitlines())

    def get_or(self, key: str, compute):
        if key not in self:
            self[key] = compute()
            with self._file.open("a") as file:
                print(json.dumps([key, self[key]]), file=file)
        return self[key]


def draw(executed: dict[str, dict[int, list[str]]], seed: int) -> Iterator[Fault]:
    """Each kind in turn, among the statements that the suite runs."""
    faults = faults_on(executed, Path())
    pools = [[fault for fault in faults if fault.kind == kind] for kind in KINDS]
    for pool in pools:
        random.Random(seed).shuffle(pool)
    while any(pools):
        yield from (pool.pop() for pool in pools if pool)


def tests_by_line(options: argparse.Namespace) -> dict[str, dict[str, list[str]]]:
    """By coverage.py, so that where faults go owes nothing to a selector."""
    import coverage

    settings, data = options.cache / "coveragerc", options.cache / "coverage"
    settings.write_text(f"{COVERAGE}data_file = {data}\n")
    measure = [
        f"--cov={options.source}",
        f"--cov-config={settings}",
        "--cov-context=test",
        "--cov-report=",
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", *measure, *options.pytest_args], capture_output=True
    )
    found = coverage.CoverageData(data)
    found.read()
    return {
        os.path.relpath(file): {
            str(line): [each.rpartition("|")[0] for each in contexts]
            for line, contexts in found.contexts_by_lineno(file).items()
        }
        for file in found.measured_files()
    }


def breaking_faults(
    options: argparse.Namespace, cache: Cache, clean: Run
) -> Iterator[tuple[Fault, Run]]:
    lines = cache.get_or("lines", lambda: tests_by_line(options))
    executed = {
        path: {int(line): tests for line, tests in each.items()} for path, each in lines.items()
    }
    limits = {
        "test_limit": 3 * max(clean.seconds.values()) + 2,
        "limit": 2 * sum(clean.seconds.values()) + 30,
    }

    def full_run(fault: Fault) -> dict | None:
        tests = set(executed[fault.path][fault.line])
        with fault.applied(Path()):
            # To save time, a fault that none of the tests on its line notices is passed over.
            if "" not in tests:
                files = {test.partition("::")[0] for test in tests}
                own = [a for a in options.pytest_args if not a.endswith(".py") or a in files]
                quick = run_pytest(["-x", *own], tests - set(clean.failed), **limits)
                if quick and quick.collects and not quick.failed:
                    return None
            run = run_pytest(options.pytest_args, **limits)
        failed = sorted(set(run.failed) - set(clean.failed)) if run else []
        return (
            {"failed": failed, "collects": run.collects}
            if run and (failed or not run.collects)
            else None
        )

    for fault in draw(executed, options.seed):
        if result := cache.get_or(str(fault), lambda fault=fault: full_run(fault)):
            yield fault, Run(**result)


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


def peer_selection(options: argparse.Namespace, flag: str) -> dict:
    shutil.rmtree(options.cache / "testmon")
    shutil.copytree(options.cache / "testmon-recorded", options.cache / "testmon")
    flags = [flag, "--testmon-forceselect"] if flag == "--testmon" else [flag]
    return asdict(run_pytest([*flags, *options.pytest_args], runs=False, limit=120) or Run())


def own_selection(options: argparse.Namespace, plan: list[str]) -> Run:
    done = subprocess.run(plan, capture_output=True, text=True)
    if done.returncode:
        assert "there is no plan" in done.stderr, done.stderr
        return Run()
    tests = json.loads((options.cache / "plan.json").read_bytes())["tests"]
    return Run([test["id"] for test in tests if test["decision"] == "run"], collects=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="the folder that gets the faults")
    parser.add_argument("--faults", type=int, required=True, help="how many must break a test")
    parser.add_argument("--cache", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--pytest-args", type=shlex.split, default=[])
    parser.add_argument("--preload", nargs="*", default=[], help="libraries to import only once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-runs-only", action="store_true", help="only fill the cache")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.path.insert(0, os.getcwd())
    for library in options.preload:
        importlib.import_module(library)

    cache = Cache(options.cache / "runs.jsonl")
    clean = Run(**cache.get_or("clean", lambda: asdict(run_pytest(options.pytest_args))))
    faults = [
        each
        for _, each in zip(
            range(options.faults), breaking_faults(options, cache, clean), strict=False
        )
    ]
    if options.full_runs_only:
        return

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


if __name__ == "__main__":
    main()
