"""Draws faults, and finds out by plain pytest what each breaks."""

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from forked import Run, run_pytest

from fastci_action.replay.mutations import KINDS, Fault, faults_on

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


def judged_faults(
    options: argparse.Namespace, cache: Cache, clean: Run
) -> Iterator[tuple[Fault, Run | None]]:
    """Each with the full run that it broke, if it did."""
    lines = cache.get_or("lines", lambda: tests_by_line(options))
    executed = {
        path: {int(line): tests for line, tests in each.items()} for path, each in lines.items()
    }
    limits = {
        "test_limit": 3 * max(clean.seconds.values()) + 2,
        "limit": 2 * sum(clean.seconds.values()) + 30,
    }

    stop = ["-x"] if options.whole_runs and not clean.failed else []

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
            run = run_pytest([*stop, *options.pytest_args], **limits)
        failed = sorted(set(run.failed) - set(clean.failed)) if run else []
        if run and (failed or not run.collects):
            return {"failed": failed, "collects": run.collects, "seconds": run.seconds}
        return None

    for fault in draw(executed, options.seed):
        result = cache.get_or(f"{stop} {fault}", lambda fault=fault: full_run(fault))
        yield fault, result and Run(**result)
