"""Notes the programs that the project starts, and what FastCI cannot see of them."""

from __future__ import annotations

import os
import sys

from _fastci.system import content

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _fastci.recorder import Recorder

_SHELL_SYNTAX = set(";&|<>$`(")
_STARTERS = ("subprocess", "os", "asyncio", "_fastci.children")


def note_program(recorder: Recorder, arguments: Any, folder: Any, caller: FrameType | None) -> None:
    single = isinstance(arguments, (str, bytes, os.PathLike))
    words = " ".join(map(os.fsdecode, [arguments] if single else arguments)).split()
    if words[:2] == ["/bin/sh", "-c"] and _SHELL_SYNTAX.isdisjoint("".join(words)):
        words = words[2:]
    program = next((word for word in words if "=" not in word), "")
    may_read = os.path.basename(program) != "nvidia-smi" and not _is_python(program)
    if may_read and _is_called_by_project(recorder, caller):
        recorder.note("program", os.path.basename(program))
    if _hides_python(words):
        recorder.note("blind", "it starts Python with -I, -E, -S or env -i")
    for word in words:
        named = os.path.join(os.fsdecode(folder or ""), word.rpartition("=")[2])
        is_data = not word.endswith(".py") and content(named, 0) is not None
        if is_data and (path := recorder.paths.relative(named)):
            recorder.note("opened", path)


def note_replacement(recorder: Recorder, program: Any) -> None:
    """A process becomes another program, as `python -m ruff` does."""
    if not isinstance(program, int) and not _is_python(name := os.fsdecode(program)):
        recorder.note("program", os.path.basename(name))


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


def _is_called_by_project(recorder: Recorder, frame: FrameType | None) -> bool:
    """A library's own `uname`, `ldconfig` or compiler reads nothing of the project's."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module not in _STARTERS and module.partition(".")[0] not in _STARTERS:
            return module == "_fastci.commands" or bool(recorder.unit_of(frame.f_code))
        frame = frame.f_back
    return False


def _is_python(program: str) -> bool:
    """Or a script of Python's such as torchrun, which reports for itself."""
    folders = [*os.environ.get("PATH", "").split(os.pathsep), os.path.dirname(sys.executable)]
    files = [program] if "/" in program else (f"{folder}/{program}" for folder in folders)
    first = next(filter(None, (content(file, 256) for file in files)), b"").partition(b"\n")[0]
    is_script = first.startswith(b"#!") and b"python" in first
    return is_script or os.path.basename(program).startswith("python")


def _hides_python(words: list[str]) -> bool:
    """Whether the command keeps `sitecustomize` from a Python that it starts."""
    program = ""
    for word in words:
        if not word.startswith("-") or word.startswith(("-m", "-c")):
            program = os.path.basename(word)
            continue
        clears_environment = program == "env" and word in ("-", "-i", "--ignore-environment")
        isolates = (
            program.startswith("python") and word[1:2] not in "-WX" and set(word) & set("IES")
        )
        if clears_environment or isolates:
            return True
    return False
