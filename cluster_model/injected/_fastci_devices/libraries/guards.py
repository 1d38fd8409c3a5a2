"""Tells an import that a program cannot do without from one that it only tries."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from types import FrameType

_HARNESSES = {"_pytest", "pluggy", "runpy", "multiprocessing", "threading", "unittest", "_fastci"}
_OF_IMPORTS = {"ImportError", "ModuleNotFoundError"}
_BROAD = {"", "Exception", "BaseException"}


def is_import_optional() -> bool:
    """Of the one in hand. A broad handler counts only as long as nothing but imports lead here."""
    is_chain_of_imports = True
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, function = (
            str(frame.f_globals.get("__name__")).partition(".")[0],
            frame.f_code.co_name,
        )
        if function == "importorskip" or (package, function) == ("importlib", "find_spec"):
            return True
        if package in _HARNESSES and function not in ("exec_module", "execute", "then_act"):
            return False
        if package in ("importlib", "_frozen_importlib", "_fastci_devices", *_HARNESSES):
            continue
        caught = _caught_at(frame, line)
        if caught & _OF_IMPORTS or (is_chain_of_imports and caught & _BROAD):
            return True
        is_chain_of_imports &= function == "<module>"
    return False


def _caught_at(frame: FrameType, line: int) -> set[str]:
    """By a handler that goes on, rather than one that raises in better words."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return set()
    caught: list[ast.AST | None] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Try, ast.With)) and _holds(node.body, line):
            for handler in getattr(node, "handlers", ()):
                caught += [handler.type] * (not isinstance(handler.body[-1], ast.Raise))
            contexts = (each.context_expr for each in getattr(node, "items", ()))
            caught += (
                c
                for c in contexts
                if ast.unparse(c).partition("(")[0].endswith(("suppress", "raises"))
            )
    names = (
        getattr(part, "id", None) if each else ""
        for each in caught
        for part in ast.walk(each or ast.Pass())
    )
    return {each for each in names if each is not None}


def _holds(block: list[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)
