"""Times pytest-testmon on the commits of a `fastci replay --json FILE`.

python benchmarks/replay_testmon.py FILE -- PYTEST_ARGS      # at the root of a clean checkout
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import git


def testmon(arguments: list[str]) -> tuple[float, int]:
    start = time.monotonic()
    command = [sys.executable, "-m", "pytest", "--testmon", *arguments]
    status = subprocess.run(command, capture_output=True).returncode
    return time.monotonic() - start, status


def main(file: str, _: str, *arguments: str) -> None:
    commits, repository = json.loads(Path(file).read_bytes())["commits"], git.Git()
    home = repository.branch("--show-current") or repository.rev_parse("HEAD")
    total, known = 0.0, None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TESTMON_DATAFILE"] = f"{folder}/data"
        try:
            for commit in (each["commit"] for each in commits):
                if (parent := repository.rev_parse(f"{commit}^")) != known:
                    repository.checkout(parent)
                    testmon([*arguments])
                repository.checkout(known := commit)
                seconds, status = testmon([*arguments])
                total += seconds
                print(f"{commit[:8]} {seconds:6.1f} s, status {status}", flush=True)
        finally:
            repository.checkout(home)
    full, ours = (sum(each[side]["seconds"] for each in commits) for side in ("full", "fastci"))
    print(f"testmon {total:.0f} s, FastCI {ours:.0f} s, the full suite {full:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
