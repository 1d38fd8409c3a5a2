"""pytest's items and reports, as the plain data that the log holds."""

from __future__ import annotations

import ast
import inspect
import os
import re
from contextlib import suppress
from typing import Any
from zlib import crc32

import pytest

from _fastci.secrets.masking import Names, masked

MOST_OUTPUT = 8000
_MOST_MASKED = 4 * MOST_OUTPUT
_LONGEST_PARAMETER = 100
_MOST_OF_FRAMES = 1000
# In pytest's traceback, a frame in a file below the working directory that is no library's.
_OWN_FRAME = re.compile(r"^(?![\s/]|\.\./|.*-packages/)[^:\n]+\.py:\d+: .*\n", re.MULTILINE)
_CHECKS = re.compile(r"@py|assert|raises|warns|fail|check|verify|expect|equal|close|Error", re.I)


def function_of(item: pytest.Item) -> Any:
    function = getattr(item, "function", None)
    function = inspect.unwrap(getattr(function, "__func__", function)) if function else None
    return function if inspect.isfunction(function) else None


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def lines_that_only_delegate(item: pytest.Item) -> list[int]:
    """All of the test function's, if it checks nothing itself."""
    code = getattr(function_of(item), "__code__", None)
    if (
        not code
        or _CHECKS.search(" ".join(code.co_names))
        or any(map(inspect.iscode, code.co_consts))
    ):
        return []
    return [code.co_firstlineno, *{line for _, _, line in code.co_lines() if line}]


def has_condition_in_a_string(item: pytest.Item) -> bool:
    """One for `skipif` or `xfail` that may read the project's names, where no outline shows it."""
    for mark in (*item.iter_markers("skipif"), *item.iter_markers("xfail")):
        for condition in (*mark.args, mark.kwargs.get("condition")):
            if isinstance(condition, str):
                with suppress(SyntaxError, ValueError):  # pytest reports it
                    nodes = ast.walk(ast.parse(condition.strip()))
                    names = {each.id for each in nodes if isinstance(each, ast.Name)}
                    if names - {"os", "platform", "sys"}:
                        return True
    return False


def case_of(item: pytest.Item, path: str, secrets: Names) -> dict[str, object]:
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    fixtures = sorted(
        (name, len(chain), chain[-1].scope, chain[-1].baseid, chain[-1].func.__name__)
        for name, chain in definitions.items()
        if chain
    )
    marks = [
        (mark.name, mark.kwargs)
        if mark.name == "parametrize"
        else (mark.name, mark.args, mark.kwargs)
        for mark in item.iter_markers()
    ]
    opaque: list[object] = []
    given = _spelled_out((marks, parameters_of(item)), opaque)
    return {
        "id": item.nodeid,
        "path": path,
        "setup": crc32(secrets.put_in(ascii((fixtures, given))).encode()),
        "is_spelled_out": not opaque,
        "is_doctest": isinstance(item, pytest.DoctestItem),
    }


def _spelled_out(value: Any, opaque: list[object], depth: int = 8) -> object:
    """Plain data as it is. Anything else goes to `opaque`, since its text would not tell all."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if kind in (list, tuple, dict) and depth and len(value) <= _LONGEST_PARAMETER:
        items = value.items() if kind is dict else value
        return kind.__name__, [_spelled_out(each, opaque, depth - 1) for each in items]
    opaque.append(value)
    return ...


def verdict_of(reports: list[Any]) -> dict[str, object]:
    """One outcome for set-up, call, sub-tests and teardown."""
    if failures := [report for report in reports if report.failed]:
        crash = getattr(failures[0].longrepr, "reprcrash", None)
        texts = [failures[0].capstderr[-_MOST_MASKED:], *(each.longreprtext for each in failures)]
        printed, message, *tracebacks = without_secrets(
            texts[0], crash.message if crash else texts[1], *texts[1:]
        )
        # A child process's traceback is only in what it printed.
        printed = printed[-MOST_OUTPUT // 2 :]
        printed = printed if "Traceback" in printed else ""
        return {
            "outcome": "failed",
            "in_teardown": getattr(failures[0], "when", "") == "teardown",
            "message": message[-MOST_OUTPUT:],
            "output": _shortened("\n".join([printed, *tracebacks]).lstrip("\n")),
        }
    skips = [report for report in reports if report.skipped]
    if not skips or any(report.passed and report.when == "call" for report in reports):
        return {"outcome": "passed"}
    if hasattr(skips[0], "wasxfail"):
        return {"outcome": "xfailed", "message": without_secrets(str(skips[0].wasxfail))[0]}
    return {"outcome": "skipped", "message": without_secrets(str(skips[0].longrepr[-1]))[0]}


def without_secrets(*texts: str) -> list[str]:
    """Here a token still has the prefix that a cut may take, and a `.env` file has been loaded."""
    hidden = masked(texts, os.environ)
    return [hidden.get(text, text) for text in texts]


def _shortened(output: str) -> str:
    """A library's frames can fill all of it, so the project's keep a line each."""
    if len(output) <= MOST_OUTPUT:
        return output
    cut = output.find("\n", _MOST_OF_FRAMES - MOST_OUTPUT, -_MOST_OF_FRAMES) + 1
    cut = cut or _MOST_OF_FRAMES - MOST_OUTPUT
    frames = _OWN_FRAME.findall(output[:cut])
    while sum(map(len, frames)) >= _MOST_OF_FRAMES - 1:
        frames = frames[(len(frames) + 1) // 2 :]
    return "".join([*frames, "…\n", output[cut:]])
