"""Seeds faults in a project, and compares FastCI and its peers with what a full run finds broken.

Run it at the root of a clean git checkout with coverage, pytest-cov, pytest-testmon and `fastci`
installed. Without --whole-runs or --structural it also needs pytest-blast-radius, and so Python
3.12 or later. Full runs are kept in --cache.
"""

import argparse
import gc
import importlib
import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import selections
import verdicts
import whole_runs
from drawing import Cache, judged_faults
from forked import Run, run_pytest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="the folder that gets the faults")
    parser.add_argument("--faults", type=int, required=True, help="how many must break a test")
    parser.add_argument("--cache", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--pytest-args", type=shlex.split, default=[])
    parser.add_argument("--preload", nargs="*", default=[], help="libraries to import only once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-runs-only", action="store_true", help="only fill the cache")
    parser.add_argument("--whole-runs", action="store_true", help="time `fastci run` itself")
    parser.add_argument("--run-args", type=shlex.split, default=[], help="for `fastci run`")
    parser.add_argument("--no-peer", action="store_true", help="in --whole-runs, omit testmon")
    parser.add_argument("--structural", action="store_true", help="and reverted fixes")
    parser.add_argument("--seconds", type=float, default=540, help="after which --structural stops")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.path.insert(0, os.getcwd())
    for library in options.preload:
        importlib.import_module(library)
    gc.freeze()  # or each fork would go through all that

    cache = Cache(options.cache / "runs.jsonl")
    clean = Run(**cache.get_or("clean", lambda: asdict(run_pytest(options.pytest_args))))
    if options.structural:
        verdicts.compare(options, cache, clean)
        return
    judged, breaking = [], 0
    for fault, truth in judged_faults(options, cache, clean):
        judged.append((fault, truth))
        breaking += bool(truth)
        if breaking == options.faults:
            break
    if not options.full_runs_only:
        (whole_runs if options.whole_runs else selections).compare(options, cache, clean, judged)


if __name__ == "__main__":
    main()
