"""Tells an import that a program cannot do without from one that it only tries."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from functools import cache

_HARNESSES = {"_pytest", "pluggy", "runpy", "multiprocessing", "threading", "unittest", "_fastci"}
_OF_IMPORTS = {"ImportError", "ModuleNotFoundError"}
_BROAD = {"Exception", "BaseException"}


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
        # From Python 3.11, code says whether it has any handler at all.
        has_handlers = getattr(frame.f_code, "co_exceptiontable", True)
        caught = _caught_at(frame.f_code.co_filename, line) if has_handlers else set()
        if caught & _OF_IMPORTS or (is_chain_of_imports and caught & _BROAD):
            return True
        is_chain_of_imports &= function == "<module>"
    return False


@cache
def _guards_in(file: str) -> list[ast.Try | ast.With]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With))]


def _caught_at(file: str, line: int) -> set[str]:
    """By a handler that goes on, rather than one that raises in better words."""
    caught: set[str] = set()
    for node in _guards_in(file):
        if isinstance(node, ast.Try) and _holds(node.body, line):
            for handler in node.handlers:
                if not isinstance(handler.body[-1], ast.Raise):
                    caught |= _names_in(handler.type) if handler.type else _BROAD
        elif isinstance(node, ast.With) and _holds(node.body, line):
            for context in (each.context_expr for each in node.items):
                caught |= _names_in(context) - (
                    set() if "suppress" in ast.unparse(context) else _BROAD
                )
    return caught


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _holds(block: list[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)
