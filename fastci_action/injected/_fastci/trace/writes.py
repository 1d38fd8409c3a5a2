"""Notes the files that a process writes in the repository, and the variables that it sets."""

from __future__ import annotations

import os

from _fastci.runtime.import_hooks import after_import
from _fastci.trace import audit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _fastci.trace.recorder import Recorder

set_by_libraries: set[str] = set()  # as "$NAME", while they were imported

_OF_PYTHON = ("__pycache__", ".pytest_cache", "pytest-cache-files-")
_PATHS = {"os.mkdir": 1, "os.remove": 1, "os.rename": 2, "os.rmdir": 1, "os.truncate": 1}


def start(recorder: Recorder) -> None:
    def wrote(target: Any) -> None:
        if isinstance(target, (str, bytes, os.PathLike)):
            name = os.fsdecode(target)
            is_data = "\0" not in name and not any(part in name for part in _OF_PYTHON)
            if is_data and (path := recorder.paths.relative(name)):
                recorder.note("wrote", path)

    def on_audit(event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                wrote(arguments[0])
        elif event == "os.putenv":
            name = os.fsdecode(arguments[0])
            if name == "PYTEST_CURRENT_TEST":  # three times in every test
                return
            if _is_in_import_of_library(recorder, caller):
                set_by_libraries.add(f"${name}")
            elif not recorder.is_for_coverage and not _is_restoring(caller):
                recorder.note("wrote", f"<set> ${name}")
        elif event == "os.truncate" or arguments[-1] == -1:  # or it is relative to a descriptor
            for target in arguments[: _PATHS[event]]:
                wrote(target)

    def watch_saving(serialization: Any) -> None:
        """`torch.save` opens its file in C++."""
        writer = serialization._open_zipfile_writer_file
        open_file = writer.__init__

        def __init__(self: object, name: str) -> None:
            wrote(name)
            open_file(self, name)

        writer.__init__ = __init__

    audit.listen(("open", "os.putenv", *_PATHS), on_audit)
    after_import("torch.serialization", watch_saving)


def _is_in_import_of_library(recorder: Recorder, frame: FrameType | None) -> bool:
    while frame and not recorder.unit_of(frame.f_code):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _is_restoring(frame: FrameType | None) -> bool:
    """`os.environ.update` is how a copy of all variables is put back."""
    while frame and frame.f_code.co_name in ("guarded_putenv", "__setitem__"):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "update")
