"""Small faults in Python source."""

import ast
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KINDS = ("operator", "constant", "default", "deletion", "config")
_SWAPS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Lt: ast.GtE,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
    ast.GtE: ast.Lt,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    path: str
    line: int  # of its statement
    start: tuple[int, int]
    end: tuple[int, int]
    text: str

    def __str__(self) -> str:
        return f"{self.kind} {self.path}:{self.start[0]}:{self.start[1]} -> {self.text}"

    @contextmanager
    def applied(self, root: Path) -> Iterator[None]:
        file = root / self.path
        source = file.read_bytes()
        lines = source.splitlines(keepends=True)
        start, end = (sum(map(len, lines[: line - 1])) + at for line, at in (self.start, self.end))
        _rewrite(file, source[:start] + self.text.encode() + source[end:])
        try:
            yield
        finally:
            _rewrite(file, source)


def faults_on(lines: Mapping[str, Container[int]], root: Path) -> list[Fault]:
    """In the statements that start on those lines of each file."""
    faults: list[Fault] = []
    for path in sorted(lines):
        with suppress(SyntaxError):  # the project's Python may be newer
            found = _faults(path, ast.parse((root / path).read_bytes()), None)
            faults += (fault for fault in found if fault.line in lines[path])
    return faults


def _rewrite(file: Path, content: bytes) -> None:
    """Python trusts its bytecode if the size and the second are the same."""
    later = file.stat().st_mtime + 1
    file.write_bytes(content)
    os.utime(file, (later, later))


def _faults(
    path: str, parent: Any, statement: ast.stmt | None, kind: str = "config"
) -> Iterator[Fault]:
    for field, value in ast.iter_fields(parent):
        if field in ("annotation", "returns"):
            continue
        for node in value if isinstance(value, list) else [value]:
            if not _is_code(node):
                continue
            owner: Any = node if isinstance(node, ast.stmt) else statement
            inner = kind
            if isinstance(parent, (ast.FunctionDef, ast.AsyncFunctionDef)):
                inner = {"body": "constant", "args": "default"}.get(field, kind)
                if field == "args":  # it counts as run if the function is
                    owner = next((each for each in parent.body if not _is_doc(each)), None)
            for found, text in _replacements(node, inner):
                start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
                if owner:
                    yield Fault(found, path, owner.lineno, start, end, text)
            yield from _faults(path, node, owner, inner)


def _replacements(node: ast.AST, kind: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr, ast.Return, ast.Raise)):
        if kind == "constant":
            yield "deletion", "pass"
    elif isinstance(node, ast.Constant):
        if isinstance(node.value, bool):
            yield kind, repr(not node.value)
        elif isinstance(node.value, (int, float)):
            yield kind, repr(node.value + 1)
        elif isinstance(node.value, str):
            yield kind, f"({'X' + node.value!r})"
    elif isinstance(node, (ast.BinOp, ast.BoolOp, ast.Compare)):
        copy: Any = ast.parse(f"({ast.unparse(node)})", mode="eval").body
        operator = _SWAPS.get(type(copy.ops[0] if isinstance(copy, ast.Compare) else copy.op))
        if operator:
            copy.op, copy.ops = operator(), [operator(), *getattr(copy, "ops", [])[1:]]
            yield "operator", f"({ast.unparse(copy)})"


def _is_code(node: object) -> bool:
    return isinstance(node, ast.AST) and not isinstance(node, ast.JoinedStr) and not _is_doc(node)


def _is_doc(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
