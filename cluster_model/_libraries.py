"""Finds which of the libraries that have stand-ins a project lists among its dependencies."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STAND_INS = ("apex", "flash-attn", "transformer-engine")
_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", "environment*.y*ml"),
    *("*requirements*.txt", "*requirements*.in", "requirements/**/*.txt", "requirements/**/*.in"),
)
_NAME = r"(apex|flash[-_]attn|transformer[-_]?engine)"
_MENTION = re.compile(_NAME, re.IGNORECASE)
# A name with whatever may follow it in a requirement, or the address of its repository.
_REQUIREMENT = re.compile(
    rf"(?:-e |- )?(?:{_NAME}(?:[-_](?:torch|cu\d+))?\s*(?:$|[\[<>=!~;@(#])"
    r"|git\+\S*/(apex|flash-attention|transformerengine)\b)",
    re.IGNORECASE,
)
_BY_INITIAL = {name[0]: name for name in STAND_INS}


def declared_libraries(*folders: Path) -> list[str]:
    """An extra counts: these need CUDA to install, so few projects can require them outright."""
    files = {file for folder in folders for pattern in _FILES for file in folder.glob(pattern)}
    lines = (line for file in files for line in _requirements(file))
    found = filter(None, (_REQUIREMENT.match(line.strip()) for line in lines))
    return sorted({_BY_INITIAL[(each[1] or each[2])[0].lower()] for each in found})


def _requirements(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if not _MENTION.search(text) and "flash-attention" not in text:
            return []
        if file.suffix == ".toml":
            return list(_in_pyproject(text))
        return list(_in_setup(text)) if file.suffix == ".py" else text.splitlines()
    except (OSError, ValueError, SyntaxError, RecursionError):  # not ours to report
        return []


def _in_pyproject(text: str) -> Iterator[str]:
    import tomli

    def within(value: object, is_listed: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, each in value.items():
                if is_listed and not isinstance(each, list):  # Poetry's names are keys
                    yield key
                yield from within(each, is_listed or bool(_LISTS_DEPENDENCIES.fullmatch(key)))
        elif isinstance(value, list) and is_listed:
            yield from (each for each in value if isinstance(each, str))

    return within(tomli.loads(text), is_listed=False)


_LISTS_DEPENDENCIES = re.compile(r"(?:optional-|dev-|extra-|pypi-)?dependencies|dependency-groups")


def _in_setup(text: str) -> Iterator[str]:
    import ast

    nodes: Iterator[Any] = ast.walk(ast.parse(text))
    listed = (each for node in nodes if isinstance(node, ast.List) for each in node.elts)
    return (str(each.value) for each in listed if isinstance(each, ast.Constant))
