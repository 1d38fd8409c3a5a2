"""Which modules each module imports as it loads, also those that were loaded already."""

from __future__ import annotations

import builtins
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import resolve_name
from types import FrameType
from typing import Any


class ImportGraph:
    def __init__(self) -> None:
        self.imported_by: defaultdict[str, set[str]] = defaultdict(set)
        self.sought: set[str] = set()  # any other was put into `sys.modules` by a module's own code

    @contextmanager
    def recording(self) -> Iterator[None]:
        do_import = builtins.__import__

        def import_and_note(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = do_import(name, globals, locals, fromlist, level)
            whole = resolve_name("." * level + name, globals["__package__"]) if level else name
            named = (whole, *(f"{whole}.{each}" for each in fromlist or ()))
            self.imported_by[_loading(sys._getframe())].update(filter(sys.modules.get, named))
            return module

        vars(builtins)["__import__"] = import_and_note
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            vars(builtins)["__import__"] = do_import

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """`importlib.import_module` goes past `__import__`, and so does the search for a spec."""
        frame = sys._getframe(2)
        if frame.f_code.co_name == "_find_and_load_unlocked":
            self.sought.add(name)
            self.imported_by[_loading(frame)].add(name)

    def loaded_with(self, name: str) -> set[str]:
        found, waiting = {name, ""}, [name]
        for each in waiting:
            more = {each.rpartition(".")[0], *self.imported_by.get(each, ())} - found
            found |= more
            waiting += more
        return found - {""}


def _loading(frame: FrameType | None) -> str:
    while frame and frame.f_code.co_name != "_load_unlocked":
        frame = frame.f_back
    return str(frame.f_locals["spec"].name) if frame else ""
