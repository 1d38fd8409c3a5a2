"""What pytest's start-up has done outside its process, which a fork must find as it was."""

from __future__ import annotations

import ast
import atexit
import dis
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from _fastci.runtime.real_os import real
from _fastci.trace import audit, log
from _fastci.trace.recorder import current as recorder

_TEMPORARY = ("tempfile.mkdtemp", "tempfile.mkstemp")
_WRITES = {"open": 0, "os.mkdir": 0, "sqlite3.connect": 0, "os.rename": 1, "os.symlink": 1}
_ENDINGS = ("pytest_sessionfinish", "pytest_unconfigure")


class StartupEffects:
    """Watches from before the first conftest until `stop`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._is_on, self._has_clean_up = config, True, False
        self._stamps: dict[str, object] = {}
        self._originals = atexit.register, config.add_cleanup
        atexit.register = self._noting_clean_up(atexit.register)
        vars(config)["add_cleanup"] = self._noting_clean_up(config.add_cleanup)
        audit.listen((*_TEMPORARY, *_WRITES), self._on_audit)

    def stop(self) -> None:
        self._is_on = False
        audit.stop_listening(self._on_audit)
        atexit.register, vars(self._config)["add_cleanup"] = self._originals
        self._stamps = {path: _stamp(path) for path in self._stamps}

    @property
    def has_clean_up(self) -> bool:
        """Whether the project does anything as pytest ends. That may undo what it did to start."""
        hooks = (
            each for name in _ENDINGS for each in getattr(self._config.hook, name).get_hookimpls()
        )
        codes = filter(None, (getattr(each.function, "__code__", None) for each in hooks))
        own = (code for code in codes if recorder.paths.relative(code.co_filename))
        calls = ("CALL" in each.opname for code in own for each in dis.get_instructions(code))
        return self._has_clean_up or any(calls)

    @property
    def are_untouched(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())

    def _noting_clean_up(self, register: Any) -> Any:
        def register_and_note(*arguments: object, **options: object) -> object:
            self._has_clean_up |= self._is_on and recorder.owns(sys._getframe(1))
            return register(*arguments, **options)

        return register_and_note

    def _on_audit(self, event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        """Any temporary file, and what the project writes. A library's cache may well change."""
        flags = arguments[2] if event == "open" else os.O_WRONLY
        if flags & os.O_ACCMODE == os.O_RDONLY or flags & os.O_APPEND:
            return  # a log grows under a new pytest too
        target = arguments[_WRITES.get(event, 0)]
        if isinstance(target, (str, bytes, os.PathLike)) and (
            event in _TEMPORARY or _is_for_project(caller)
        ):
            self._stamps[os.path.abspath(os.fsdecode(target))] = None


def acts_as_it_is_imported(file: Path) -> bool:
    """Whether a file of tests has a statement for its effect, which a later file may rely on."""
    with suppress(SyntaxError, ValueError, OSError):
        return file.suffix == ".py" and any(_effects(ast.parse(file.read_bytes())))
    return True


def _effects(node: ast.AST) -> Iterator[bool]:
    for each in ast.iter_child_nodes(node):
        if isinstance(each, ast.Expr):
            is_call = isinstance(each.value, ast.Call)
            yield is_call and not ast.unparse(each).startswith("pytest.")
        elif isinstance(each, (ast.Attribute, ast.Subscript)):
            yield not isinstance(each.ctx, ast.Load)
        elif isinstance(each, ast.If) and "__main__" in ast.unparse(each.test):
            continue
        elif not isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield from _effects(each)


def _stamp(path: str) -> object:
    with suppress(OSError, ValueError):
        status = real.stat(path)
        return None if path.startswith("/dev/null") else (status.st_ino, status.st_mtime_ns)
    return None


def _is_for_project(frame: FrameType | None) -> bool:
    """Called by its code, and not by the import of a module on the way."""
    while frame and not recorder.owns(frame):
        if "importlib" in frame.f_code.co_filename or frame.f_globals is vars(log):
            return False
        frame = frame.f_back
    return bool(frame)
