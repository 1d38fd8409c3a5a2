"""Times whole commands on one-line changes to a project: pytest, pytest-testmon and FastCI.

Run it at the root of a clean git checkout, in an environment that has all three. Each edit is
made in turn and undone. It leaves nothing in the checkout.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(label: str, command: list[str], full: float | None = None) -> float:
    start = time.monotonic()
    status = subprocess.run(command, capture_output=True).returncode
    seconds = time.monotonic() - start
    ratio = f"{seconds / full:5.2f} of the full suite" if full else ""
    print(f"  {label:16} {seconds:6.1f} s  exit {status}  {ratio}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--edit", nargs=3, action="append", metavar=("FILE", "OLD", "NEW"), default=[]
    )
    parser.add_argument("--pytest-args", type=shlex.split, default=[])
    parser.add_argument("--cluster", default="auto")
    parser.add_argument(
        "--launcher", help="the suite then runs on 8 simulated GPUs, without testmon"
    )
    parser.add_argument("--record-args", type=shlex.split, default=[])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        data, report = Path(scratch, "testmon"), Path(scratch, "report.json")
        os.environ["TESTMON_DATAFILE"] = str(data)
        pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments.pytest_args]
        suite = [
            f"--cluster={arguments.cluster}",
            "--store",
            f"{scratch}/store",
            "--",
            *arguments.pytest_args,
        ]
        if launcher := arguments.launcher:
            pytest[:1] = ["fastci", "sim", "--gpus=8", "--", *shlex.split(launcher)]
            suite.insert(0, f"--launcher={launcher}")
        run = ["fastci", "run", "--base", "HEAD", "--json", str(report), *suite]

        print("The full suite")
        full = statistics.median(timed("pytest", pytest) for _ in range(arguments.repeats))
        if not launcher:
            timed("testmon records", [*pytest, "--testmon"], full)
        timed("fastci record", ["fastci", "record", *arguments.record_args, *suite], full)
        recorded = {file: file.read_bytes() for file in Path(scratch).glob("testmon*")}

        for name, old, new in arguments.edit:
            print(f"{name}: {old} -> {new}")
            file, original = Path(name), Path(name).read_text()
            if original.count(old) != 1:
                parser.error(f"{old!r} must occur once in {name}")
            file.write_text(original.replace(old, new))
            try:
                for _ in range(arguments.repeats):
                    for each, content in recorded.items():  # testmon learns from every run
                        each.write_bytes(content)
                    if not launcher:
                        timed("testmon", [*pytest, "--testmon", "--testmon-forceselect"], full)
                    timed("fastci run", run, full)
            finally:
                file.write_text(original)
            tests = json.loads(report.read_bytes())["tests"]
            ran = sum(test["seconds"] is not None for test in tests)
            print(
                f"  FastCI ran {ran} of {len(tests)}; first: {tests[0]['id']} {tests[0]['outcome']}"
            )


if __name__ == "__main__":
    main()
