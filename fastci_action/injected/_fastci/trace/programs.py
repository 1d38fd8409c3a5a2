"""Notes the programs that the project starts, and what FastCI cannot see of them."""

from __future__ import annotations

import os
import sys

from _fastci.runtime.real_os import content
from _fastci.trace import shell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _fastci.trace.recorder import Recorder

_SHELL_SYNTAX = set(";&|<>$`(")
# These open no Python file, whatever they are given. A `$` may stand for Python itself.
_BLIND_TO_SOURCE = {
    *shell.SHELLS - {"make"},
    *("", ":", "[", "[[", "}", "basename", "case", "cd", "date", "dirname", "done", "echo", "esac"),
    *(
        "exit",
        "export",
        "false",
        "fi",
        "for",
        "hostname",
        "kill",
        "local",
        "ls",
        "mkdir",
        "mpiexec",
    ),
    *(
        "mpirun",
        "nproc",
        "nvcc",
        "nvidia-smi",
        "printf",
        "ps",
        "pwd",
        "rm",
        "set",
        "shift",
        "sleep",
    ),
    *("test", "touch", "trap", "true", "uname", "unset", "wait", "which"),
}
_READ_ONLY_ARGUMENTS = {"cat", "cp", "head", "mv", "sed", "sort", "tail", "tee", "wc"}
_GIT_READS_SOURCE = {"archive", "diff", "grep", "show", "status"}
_STARTERS = ("subprocess", "os", "asyncio", "pathlib", "genericpath", "_fastci.runtime.child_env")


def note_program(recorder: Recorder, arguments: Any, folder: Any, caller: FrameType | None) -> None:
    single = isinstance(arguments, (str, bytes, os.PathLike))
    given = list(map(os.fsdecode, [arguments] if single else arguments))
    commands = shell.commands_in(given, os.fsdecode(folder or ""), set())
    words = " ".join(given).split()
    if words[:2] == ["/bin/sh", "-c"] and _SHELL_SYNTAX.isdisjoint("".join(words)):
        words = words[2:]
    program = next((word for word in words if "=" not in word), "")
    may_read = os.path.basename(program) != "nvidia-smi" and not _is_python(program)
    if may_read and is_called_by_project(recorder, caller):
        recorder.note("program", os.path.basename(program))
        if any(map(_may_read_source, commands)):
            recorder.note("opened", "<source>")
    if any(map(shell.hides_python, (words, *commands))):
        recorder.note("blind", "it starts Python with -I, -E, -S, env -i or its own PYTHONPATH")
    for word in words:
        named = os.path.join(os.fsdecode(folder or ""), word.rpartition("=")[2])
        is_data = not word.endswith(".py") and content(named, 0) is not None
        if is_data and (path := recorder.paths.relative(named)):
            recorder.note("opened", path)


def note_replacement(recorder: Recorder, program: Any) -> None:
    """A process becomes another program, as `python -m ruff` does."""
    if not isinstance(program, int) and not _is_python(name := os.fsdecode(program)):
        recorder.note("program", os.path.basename(name))
        if _may_read_source([name]):
            recorder.note("opened", "<source>")


def note_own_entry(recorder: Recorder) -> None:
    """Code that is passed with -c, or written to a temporary script, is in no outline."""
    entry = sys.argv[0] if getattr(sys, "argv", None) else "-"
    if entry == "-c":
        is_unknown = not any(word.startswith("from multiprocessing") for word in sys.orig_argv)
    else:
        is_script = entry.endswith(".py") and "-packages/" not in entry
        is_unknown = entry in ("", "-") or (is_script and not recorder.paths.relative(entry))
    if is_unknown:
        recorder.note("unknown-code", "")


def is_called_by_project(recorder: Recorder, frame: FrameType | None) -> bool:
    """A library's own `uname`, `ldconfig` or compiler reads nothing of the project's."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module not in _STARTERS and module.partition(".")[0] not in _STARTERS:
            return module == "_fastci.plugin.commands" or bool(recorder.unit_of(frame.f_code))
        frame = frame.f_back
    return False


def _may_read_source(words: list[str]) -> bool:
    """As a linter or `grep` does."""
    program = shell.program_of(words)
    name = os.path.basename(program)
    if name == "git":
        return not _GIT_READS_SOURCE.isdisjoint(words)
    if name in _READ_ONLY_ARGUMENTS:
        return any(word.endswith((".py", "*")) or word[0:1] == "$" for word in words)
    return name not in _BLIND_TO_SOURCE and program[0] != "$" and not _is_python(program)


def _is_python(program: str) -> bool:
    """Or a script of Python's such as torchrun, which reports for itself."""
    folders = [*os.environ.get("PATH", "").split(os.pathsep), os.path.dirname(sys.executable)]
    files = [program] if "/" in program else (f"{folder}/{program}" for folder in folders)
    first = next(filter(None, (content(file, 256) for file in files)), b"").partition(b"\n")[0]
    is_script = first.startswith(b"#!") and b"python" in first
    return is_script or os.path.basename(program).startswith("python")
