"""Finds the loops around a line of the project's source."""

import ast
from pathlib import Path

_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def loops_around(root: Path, location: str) -> set[str]:
    """Each as the location of its first line."""
    path, _, line = location.rpartition(":")
    try:
        tree = ast.parse((root / path).read_bytes())
    except (OSError, SyntaxError, ValueError):  # a library's file, or a newer Python's
        return set()
    return {
        f"{path}:{node.lineno}"
        for node in ast.walk(tree)
        if isinstance(node, _LOOPS) and node.lineno <= int(line) <= (node.end_lineno or 0)
    }
