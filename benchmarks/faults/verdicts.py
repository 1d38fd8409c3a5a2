"""Counts the structural faults and reverted fixes on which `fastci run` would be green.

Each step is kept in the cache, so a run that is stopped goes on where it was. FastCI's own steps
are kept for its version, and are taken again when its source has changed.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import zip_longest
from pathlib import Path

from changes import Change, reverted_fixes
from drawing import Cache, tests_by_line
from forked import Run, run_pytest
from selections import peer_selection, restore_testmon
from structure import DEPEND_ON_ORDER, structural_changes

import fastci_action

_MOST_HARMLESS = 8  # a kind is given up when the suite has passed this many of it in a row


def compare(options: argparse.Namespace, cache: Cache, clean: Run) -> None:
    if clean.failed:  # every run would be red
        sys.exit(f"Leave out the tests that fail with no fault: {clean.failed}")
    deadline, rows = time.monotonic() + options.seconds, []
    _record_testmon(options)
    version = None if options.full_runs_only else _record_fastci(options)
    harmless_in_a_row = Counter()
    for change in _drawn(options, cache, clean):
        if harmless_in_a_row[change.kind] >= _MOST_HARMLESS and change.kind != "reverted fix":
            continue
        if len(rows) == options.faults or time.monotonic() > deadline:
            break
        failed = cache.get_or(
            f"full {change}", lambda c=change: _full_run(options, cache, clean, c)
        )
        harmless_in_a_row[change.kind] = 0 if failed else harmless_in_a_row[change.kind] + 1
        if not failed:
            continue
        row = {"kind": change.kind, "change": str(change)}
        steps = {"testmon": _by_testmon, **({version: _by_fastci} if version else {})}
        for name, step in steps.items():

            def take(step=step, change=change, failed=failed) -> dict:
                with change.applied():
                    return step(options, clean, change, failed)

            row["FastCI" if name == version else name] = cache.get_or(f"{name} {change}", take)
        if not row["testmon"]["selects"]:  # it may still fail another test
            key = f"verdict of testmon {change}"
            row["is_missed"] = not cache.get_or(key, lambda c=change: _testmon_fails(options, c))
        rows.append(row)
    print(f"{len(rows)} of {options.faults} faults:", dict(Counter(row["kind"] for row in rows)))
    if version and rows:
        _summarise(rows, sum(clean.cpu_seconds.values()))


def _drawn(options: argparse.Namespace, cache: Cache, clean: Run) -> Iterator[Change]:
    """Each kind in turn, in the files that the suite runs."""
    lines = cache.get_or("lines", lambda: tests_by_line(options))
    tests = sorted({test.partition("::")[0] for test in clean.selected})
    structural = structural_changes(options.source, tests, "torch" in options.preload)
    pools = defaultdict(list)
    for change in (*reverted_fixes(options.source), *structural):
        path = next(iter(change.files))
        if lines.get(path, True):
            pools[change.kind].append(change)
    for pool in pools.values():
        random.Random(options.seed).shuffle(pool)
    fixes = pools.pop("reverted fix", [])
    turns = zip_longest(fixes[::2], fixes[1::2], *pools.values())
    # What is in a nested function is found once for each function around it.
    yield from {str(each): each for turn in turns for each in turn if each}.values()


def _full_run(options: argparse.Namespace, cache: Cache, clean: Run, change: Change) -> str:
    """The first test that fails. A broken collection is too easy to find, and does not count."""
    limits = {"test_limit": 3 * max(clean.seconds.values()) + 5, "limit": 120}
    only = None
    if change.lines:  # to save time
        executed = cache["lines"].get(next(iter(change.files)), {})
        only = {test for line in change.lines for test in executed.get(str(line), ())} - {""}
        if not only:
            return ""
    if not change.kind.endswith("swapped"):  # others may fail a test that does not run the lines
        only = None
    with change.applied():
        run = run_pytest(["-x", "-qq", *options.pytest_args], only, **limits)
    return run.failed[0] if run and run.collects and run.failed else ""


def _record_testmon(options: argparse.Namespace) -> None:
    os.environ["TESTMON_DATAFILE"] = str(options.cache / "testmon" / "data")
    if not (options.cache / "testmon-recorded").exists():
        (options.cache / "testmon").mkdir(exist_ok=True)
        flags = ["--testmon", "--testmon-forceselect", *options.pytest_args]
        subprocess.run([sys.executable, "-m", "pytest", *flags], capture_output=True)
        shutil.copytree(options.cache / "testmon", options.cache / "testmon-recorded")


def _by_testmon(options: argparse.Namespace, clean: Run, _: Change, failed: str) -> dict:
    selected = peer_selection(options, "--testmon")["selected"]
    return {"selects": failed in selected, "seconds": _seconds(clean, selected)}


def _testmon_fails(options: argparse.Namespace, change: Change) -> bool:
    restore_testmon(options)
    with change.applied():
        flags = ["-x", "--testmon", "--testmon-forceselect", *options.pytest_args]
        run = run_pytest(flags, limit=120)
    return not run or bool(run.failed) or not run.collects


def _record_fastci(options: argparse.Namespace) -> str:
    """Returns a name for its version."""
    files = sorted(Path(fastci_action.__file__).parent.rglob("*.py"))
    version = blake2b(b"".join(map(Path.read_bytes, files)), digest_size=4).hexdigest()
    options.store = options.cache / f"store-{version}"
    if not options.store.exists():
        shutil.rmtree(options.cache / "store", ignore_errors=True)
        done = _fastci(options, "record", "--no-reduce")
        assert done.returncode == 0, done.stdout + done.stderr
        shutil.copytree(options.cache / "store", options.store)
    return version


def _by_fastci(options: argparse.Namespace, clean: Run, change: Change, failed: str) -> dict:
    """The plan settles it if it holds the test that fails, unless that depends on order."""
    report = options.cache / "report.json"

    def ask(command: str) -> tuple[int, list[dict]]:
        shutil.copytree(options.store, options.cache / "store", dirs_exist_ok=True)
        done = _fastci(options, command, "--base=HEAD", f"--json={report}")
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return done.returncode, json.loads(report.read_bytes())["tests"]

    is_whole = change.kind in DEPEND_ON_ORDER
    if not is_whole:
        status, tests = ask("plan")
        is_whole = not any(each["id"] == failed and each["decision"] == "run" for each in tests)
    if is_whole:
        status, tests = ask("run")
    selected = [each["id"] for each in tests if each["decision"] != "unaffected"]
    result = {"finds": status == 1 or not is_whole, "seconds": _seconds(clean, selected)}
    print(str(change)[:100], result, flush=True)
    return {**result, "was_run": is_whole}


def _fastci(options: argparse.Namespace, *words: str) -> subprocess.CompletedProcess:
    suite = ["--cluster=off", f"--store={options.cache}/store", "--", *options.pytest_args]
    extra = options.run_args if words[0] == "run" else []
    return subprocess.run(["fastci", *words, *extra, *suite], capture_output=True, text=True)


def _seconds(clean: Run, tests: list[str]) -> float:
    return round(sum(clean.cpu_seconds.get(test, 0) for test in tests), 3)


def _summarise(rows: list[dict], whole: float) -> None:
    missed = [row["change"] for row in rows if not row["FastCI"]["finds"]]
    runs = sum(row["FastCI"]["was_run"] for row in rows)
    print(f"FastCI misses {len(missed)}; {runs} were settled by a whole run", *missed, sep="\n  ")
    right = [row for row in rows if row["testmon"]["selects"]]
    print(
        f"testmon misses {sum(row.get('is_missed', False) for row in rows)},",
        f"and leaves out the first test that fails in {len(rows) - len(right)}",
    )
    for title, chosen in ("all", rows), ("the others", right):
        ours, theirs = (sum(r[name]["seconds"] for r in chosen) for name in ("FastCI", "testmon"))
        print(
            f"On {title}, FastCI selects {ours:.1f} s ({ours / whole / len(chosen):.0%} of the",
            f"suite) and testmon {theirs:.1f} s: a ratio of {ours / theirs:.2f}",
        )
