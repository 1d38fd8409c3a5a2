"""Gives each failure the line to look at, and a command that reproduces it."""

import linecache
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fastci_action.evidence.model import Suite
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings
from fastci_action.report.files import runnable
from fastci_action.report.model import Entry, Report, Suspect
from fastci_action.report.sections import file_and_line
from fastci_action.report.wording import plain
from fastci_action.support.redaction import redacted

# A frame in pytest's long or short traceback, or in Python's own, as a child process prints it.
_FRAME = re.compile(r'^([^\s:][^:\n]*):(\d+): |File "([^"\n]+)", line (\d+)', re.MULTILINE)
_TAKES_A_PATH = re.compile(r"-[ckmp]|--(ignore|deselect|cov|basetemp|[\w-]*(dir|config-file))")


def for_readers(report: Report, project: Project) -> Report:
    """Every form is made from what this returns, so none can show a secret."""
    tests = tuple(with_failure_details(each, project) for each in report.tests)
    return redacted(replace(report, tests=tests))


def with_failure_details(entry: Entry, project: Project) -> Entry:
    if entry.outcome not in ("failed", "missing"):
        return entry
    return replace(
        entry,
        location=_location(entry, project),
        suspect=entry.suspect and _with_code(entry.suspect, project),
        command=command_for(entry, project.suite, project.settings, project.root),
    )


def _with_code(suspect: Suspect, project: Project) -> Suspect:
    path, line = file_and_line(suspect.location)
    if suspect.is_removal or not line:
        return suspect
    linecache.checkcache(file := str(project.root / path))
    return replace(suspect, code=linecache.getline(file, line).strip())


def _location(entry: Entry, project: Project) -> str | None:
    """The diagnosis's, or else the innermost frame in the project's own files."""
    if entry.diagnoses and entry.diagnoses[0].location:
        return entry.diagnoses[0].location
    for frame in reversed(_FRAME.findall(plain(entry.output))):
        file, line = filter(None, frame)
        if (path := os.path.relpath(file, project.root)) in project.files:
            return f"{path}:{line}"
    return entry.location


def command_for(entry: Entry, suite: Suite, settings: Settings, root: Path) -> str:
    file, separator, name = runnable(redacted(entry.id)).partition("::")
    if file == "commands" and name in settings.commands:
        words = ["sh", "-c", settings.commands[name]]
    else:
        # An id is relative to pytest's rootdir, which need not be the working directory.
        path = os.path.relpath(root / entry.location) if entry.location else file
        python = suite.launcher or ["python"]
        words = [*python, "-m", "pytest", *_options(suite.pytest_args), path + separator + name]
    # It may have failed before it reached a GPU, and still skip where there is none.
    used_gpus = entry.simulated or entry.diagnoses or entry.base_peak_gpu_bytes
    if suite.simulated_gpus and used_gpus and not entry.without_gpus:
        hardware = ["--topology", settings.topology] if settings.topology else []
        hardware += ["--gpu-model", settings.gpu_model] * (settings.gpu_model != "a100")
        words = ["fastci", "sim", "--gpus", str(suite.simulated_gpus), *hardware, "--", *words]
    return f"cd {shlex.quote(suite.folder)} && " * (suite.folder != ".") + shlex.join(words)


def _options(arguments: Sequence[str]) -> list[str]:
    """Without those that name tests, which pytest would run as well."""

    def names_tests(argument: str) -> bool:
        path = argument.partition("::")[0]
        is_source = Path(path).suffix == ".py" and os.path.isfile(path)
        return argument.startswith("@") or is_source or os.path.isdir(path)

    return [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if _TAKES_A_PATH.fullmatch(before) or not names_tests(argument)
    ]
