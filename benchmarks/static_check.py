"""Runs the static check on git checkouts: its alarms, its speed, and the seeded faults it finds.

A fault is one of the project's own calls of torch.distributed or deepspeed.comm, found by a pattern
of this script's, put under a rank check or made asynchronous. Beside the check's time stands that
of pyflakes, which also walks Python's own syntax trees, and that of parsing alone.
"""

import argparse
import ast
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fastci_hooks.collectives import findings_in

CALL = re.compile(
    r"( +)((?:torch\.distributed|dist)\."
    r"(?:barrier|all_\w+|broadcast\w*|reduce\w*|gather\w*)\(.*\))\n"
)
FAULTS = {
    "rank check": "{0}if dist.get_rank() == 0:\n{0}    {1}\n",
    "early return": "{0}if dist.get_rank() != 0: return\n{0}{1}\n",
    "one rank skips": "{0}if dist.get_rank() != 1:\n{0}    {1}\n",
    "never waited for": "{0}{2}async_op=True)\n",
}
PARSE = "import ast, sys\nfor name in sys.argv[1:]: ast.parse(open(name, 'rb').read())"


def timed(*command: str) -> tuple[float, str]:
    """In CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, capture_output=True, text=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, done.stdout + done.stderr


def seed_faults(files: list[str], count: int, scratch: Path) -> None:
    sources = {name: Path(name).read_text(errors="replace").splitlines(True) for name in files}
    calls = [
        (name, place, match)
        for name, lines in sources.items()
        for place, match in enumerate(map(CALL.fullmatch, lines))
        if match and "async_op" not in match[2]
    ]
    tried, found = Counter[str](), Counter[str]()
    for name, place, match in random.Random(0).sample(calls, min(count, len(calls))):
        indent, call = match.groups()
        opened = call[:-1] if call.endswith("()") else call[:-1] + ", "
        for kind, template in FAULTS.items():
            if kind == "never waited for" and "object" in call.partition("(")[0]:
                continue  # these have no asynchronous form
            fault = template.format(indent, call, opened)
            source = "".join([*sources[name][:place], fault, *sources[name][place + 1 :]])
            try:
                ast.parse(source)
            except SyntaxError:
                continue
            (file := scratch / f"{tried.total()}.py").write_text(source)
            tried[kind] += 1
            found[kind] += any(
                f.node.lineno == place + fault.count("\n") for f in findings_in(file)
            )
    for kind in tried:
        print(f"  {kind}: found {found[kind]} of {tried[kind]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--faults", type=int, default=20, help="calls to seed in each checkout")
    arguments = parser.parse_args()
    for checkout in arguments.checkouts:
        os.chdir(checkout)
        listing = subprocess.check_output(["git", "ls-files", "-z", "*.py"], text=True)
        files = listing.split("\0")[:-1]
        lines = sum(Path(name).read_bytes().count(b"\n") for name in files)
        seconds, alarms = timed("fastci-check-collectives", *files)
        print(f"{checkout.name}: {lines:,} lines in {seconds:.1f} s\n{alarms}", end="")
        for peer, command in ("pyflakes", ["-m", "pyflakes"]), ("parsing", ["-c", PARSE]):
            theirs, output = timed(sys.executable, "-I", *command, *files)
            if "No module named" in output[:200]:
                sys.exit(output)
            print(f"  {seconds / theirs:.2f} of {peer} ({theirs:.1f} s)")
        with tempfile.TemporaryDirectory() as scratch:
            seed_faults(files, arguments.faults, Path(scratch))


if __name__ == "__main__":
    main()
