"""`fastci doctor`: what FastCI finds here, and what to do about anything missing."""

import os
import platform
import shutil
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from fastci_action.change import analyse_change
from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.plan.notes import STALE_DAYS
from fastci_action.project.context import Project
from fastci_action.project.gpu_libraries import gpu_libraries
from fastci_action.project.settings import Settings, load_settings
from fastci_action.report.terminal import Terminal
from fastci_action.support.text import plural, printable

_STYLES = {"ok": "", "note": "yellow", "problem": "red"}
_ASK_TORCH = """import torch
build = "CUDA" if torch.version.cuda else "ROCm" if torch.version.hip else "CPU"
print("", torch.__version__, build, torch.cuda.device_count())"""


class _Finding(NamedTuple):
    state: Literal["ok", "note", "problem"]
    subject: str
    text: str


def add_arguments(parser: ArgumentParser) -> None:
    options.add_suite(parser)


def main(arguments: Namespace) -> int:
    terminal, states = Terminal(), set()
    for state, subject, text in _findings(arguments):
        first, *rest = map(printable, text.splitlines())
        terminal.line(
            ("\n" + " " * 21).join([f"{state:8}{subject:13}{first}", *rest]), _STYLES[state]
        )
        states.add(state)
    return int("problem" in states)


def _findings(arguments: Namespace) -> Iterator[_Finding]:
    host = f"Python {platform.python_version()}, {platform.system()}"
    yield _Finding("ok", "FastCI", f"{version('fastci')} on {host}")
    try:
        settings = load_settings(Path.cwd(), arguments)
        with Project(settings) as project:
            yield _Finding("ok", "Repository", str(project.root))
            python = project.interpreter
            yield _Finding("ok", "Interpreter", f"{python.path} (Python {project.suite.python})")
            found = (name for name in python.packages if name.startswith("pytest-"))
            yield _Finding("ok", "pytest", next(found, "found").removeprefix("pytest-"))
            yield from _of_gpus(project, settings)
            yield _of_evidence(project)
    except UserError as error:
        yield _Finding("problem", "Project", str(error))


def _of_gpus(project: Project, settings: Settings) -> Iterator[_Finding]:
    python = project.interpreter
    if not python.has_torch:
        state: Literal["note", "problem"] = "problem" if settings.cluster == "sim" else "note"
        yield _Finding(state, "torch", "not installed. Only simulated GPUs need it.")
        return
    command = [python.path, "-c", _ASK_TORCH]
    asked = subprocess.run(
        command, env=project.environment, capture_output=True, text=True, errors="replace"
    )
    if asked.returncode:
        error = asked.stderr.strip().rpartition("\n")[2]
        yield _Finding("problem", "torch", f"cannot be imported: {error}. Install it again.")
        return
    release, build, count = asked.stdout.split()[-3:]
    yield _Finding("ok", "torch", f"{release}, the {build} build")
    real = plural(int(count), "real GPU")
    if not project.wants_simulation():
        yield _Finding("ok", "GPUs", f"{real}, none simulated. --cluster sim would simulate them.")
        return

    compilers = filter(None, map(shutil.which, ("g++", "c++", "clang++")))
    if compiler := os.environ.get("CXX") or next(compilers, None):
        yield _Finding("ok", "Compiler", compiler)
    else:
        yield _Finding("note", "Compiler", "none. The first use of simulated GPUs needs g++ 11.")
    try:
        with Project(replace(settings, cluster="sim")) as simulated, simulated.cluster():
            yield _Finding("ok", "GPUs", f"{real}; {settings.gpus} simulated pass the self-test")
    except UserError as error:
        yield _Finding("problem", "GPUs", str(error))
    for library, is_covered, how in gpu_libraries(project):
        yield _Finding("ok" if is_covered else "note", "Library", f"{library}: {how}")


def _of_evidence(project: Project) -> _Finding:
    project.store.check()
    found = analyse_change(project)
    if project.store.problem:
        return _Finding("problem", "Evidence", f"{project.store.problem}. Run `fastci record`.")
    if not found.evidence:
        assert found.impact.everything
        return _Finding("note", "Evidence", f"{found.impact.everything.text}.")
    snapshot, tests = found.evidence.snapshot, plural(len(found.recordings), "test")
    days = int((time.time() - snapshot.time) / 86_400)
    text = f"{tests}, recorded {plural(days, 'day')} ago at {snapshot.commit[:8]}"
    if found.impact.everything:
        advice = f"Every test would run: {found.impact.everything.text}."
    elif snapshot.is_partial:
        advice = "The recording did not finish."
    elif days >= STALE_DAYS and snapshot.commit != project.repository.head:
        advice = "Older evidence selects more."
    else:
        return _Finding("ok", "Evidence", text)
    return _Finding(
        "note", "Evidence", f"{text}\n{advice} Run `fastci record` on the default branch."
    )
