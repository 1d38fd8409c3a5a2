"""Notes the files that a process writes in the repository, and the variables that libraries set."""

from __future__ import annotations

import os
import sys

from _fastci import tracing
from _fastci.imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _fastci.recorder import Recorder

set_by_libraries: set[str] = set()  # as "$NAME", while they were imported

_PATHS = {"os.mkdir": 1, "os.remove": 1, "os.rename": 2, "os.rmdir": 1, "os.truncate": 1}
_AUDITED = {"exec", "open", "os.putenv", *_PATHS}


def start(recorder: Recorder) -> None:
    def wrote(target: Any) -> None:
        if isinstance(target, (str, bytes, os.PathLike)):
            name = os.fsdecode(target)
            is_data = "\0" not in name and "__pycache__" not in name
            if is_data and (path := recorder.paths.relative(name)):
                recorder.note("wrote", path)

    def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _AUDITED:
            return
        if event == "exec":
            tracing.resume_for(recorder, arguments[0])
        elif event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                wrote(arguments[0])
        elif event == "os.putenv":
            if _is_in_import_of_library(recorder, sys._getframe()):
                set_by_libraries.add(f"${os.fsdecode(arguments[0])}")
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

    sys.addaudithook(on_audit)
    after_import("torch.serialization", watch_saving)


def _is_in_import_of_library(recorder: Recorder, frame: FrameType | None) -> bool:
    while frame and not recorder.unit_of(frame.f_code):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
