"""Notes the environment variables that are read, by whatever name and whoever reads them.

One that the project reads is "opened", and one that a library reads for it is "probed". One that a
library may keep is also "loaded", which counts for the whole process. "*" stands for all.
"""

from __future__ import annotations

import os
import sys

from _fastci.runtime.import_hooks import after_import
from _fastci.runtime.paths import MACHINERY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

    from _fastci.trace.recorder import Recorder


def start(recorder: Recorder) -> None:
    kind: Any = type(os.environ)
    read, names = kind.__getitem__, kind.__iter__
    listed: dict[object, object] = {}  # the very strings that the last scan gave out
    is_compiling: Any = bool

    def __getitem__(self: Any, key: Any) -> Any:
        if not is_compiling() and isinstance(key, (str, bytes)) and listed.get(key) is not key:
            _note(recorder, os.fsdecode(key), sys._getframe(1))
        return read(self, key)

    def __iter__(self: Any) -> Iterator[Any]:
        if is_compiling():
            return iter(list(names(self)))
        _note(recorder, "*", sys._getframe(1))
        return map(give_out, names(self))  # `clear` asks anew for each, and takes only the first

    def give_out(key: object) -> object:
        listed[key] = key
        return key

    def on_dynamo(_: object) -> None:
        """It would trace these functions, and cannot follow a look at the stack."""
        nonlocal is_compiling
        is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    kind.__getitem__, kind.__iter__ = __getitem__, __iter__
    after_import("torch._dynamo", on_dynamo)


def _note(recorder: Recorder, name: str, caller: FrameType) -> None:
    key, how, is_kept = f"<variable> {name}", "opened", False
    frame: FrameType | None = caller
    while frame and not recorder.unit_of(frame.f_code):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # The fork server watches the same reads, from a frame in between.
        if package in MACHINERY and frame.f_globals["__name__"] != "_fastci.forkserver.early_reads":
            if how == "opened" and not is_kept:
                return
            break
        is_library = package not in sys.stdlib_module_names and package not in MACHINERY
        how = "probed" if is_library and package != "__main__" else how
        if how == "probed" and recorder.has_noted(how, key):
            return
        is_kept = is_kept or (package != "__main__" and _may_keep(frame))
        frame = frame.f_back
    if is_kept and name != "*" and not recorder.has_noted("probed", key):
        recorder.load(key)
    if not (is_kept and name == "*"):
        recorder.touch("probed" if is_kept else how, key, caller)


def _may_keep(frame: FrameType) -> bool:
    """A module that is being imported, or a function whose result is cached."""
    name = frame.f_code.co_name
    return name == "<module>" or hasattr(type(frame.f_globals.get(name)), "cache_info")
