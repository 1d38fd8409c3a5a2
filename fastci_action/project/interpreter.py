"""Finds the project's interpreter, and asks it what it has."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from fastci_action.errors import UserError
from fastci_action.project.environment import INJECTED_PATH


class Interpreter(msgspec.Struct, frozen=True):
    path: str
    version: tuple[int, int]
    has_pytest: bool
    has_torch: bool
    packages: dict[str, str]  # each name-version, or the project's name-local, and its .dist-info
    copies: dict[str, str]  # an installed copy of a package, and its place in the repository
    sites: list[str]  # the folders that packages are installed in
    search_path: list[str]  # those and all others on `sys.path`, outside the repository


def find_python(named: str | None) -> str:
    found = shutil.which(named) if named else shutil.which("python") or shutil.which("python3")
    if not found:
        raise UserError(
            f"there is no interpreter {named or 'python'!r}. Activate the project's environment, "
            "or name its Python with --python."
        )
    return os.path.abspath(found)  # not resolved: that would leave a virtual environment


def find_launcher(command: str, python: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"the launcher is not quoted as a shell would have it: {error}") from error
    if not words:
        return []
    if "pytest" in words:
        raise UserError(
            "the launcher must end before `-m pytest`, as in 'torchrun --nproc-per-node 8'. "
            "pytest's arguments go after --."
        )
    program = shutil.which(words[0], path=os.path.dirname(python)) or shutil.which(words[0])
    if not program:
        raise UserError(f"there is no launcher {words[0]!r} beside {python} or on PATH")
    return [os.path.abspath(program), *words[1:]]


def inspect(
    python: str, environment: Mapping[str, str], root: Path, files: Iterable[str]
) -> Interpreter:
    question = {"root": str(root), "files": [path for path in files if path.endswith(".py")]}
    answer = subprocess.run(
        [python, INJECTED_PATH / "_fastci" / "analysis" / "probe.py"],
        input=msgspec.json.encode(question),
        env=environment,
        capture_output=True,
    )
    if answer.returncode or not answer.stdout.endswith(b"}\n"):
        problem = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"{python} does not work as Python 3.10 or later: {problem}")
    # A start-up file of the environment may have printed first.
    facts = msgspec.json.decode(answer.stdout.splitlines()[-1])
    interpreter = msgspec.convert({**facts, "path": python}, Interpreter)
    if not interpreter.has_pytest:
        raise UserError(
            f"{python} has no pytest. Install it there ({python} -m pip install pytest), "
            "or name the project's interpreter with --python."
        )
    return interpreter
