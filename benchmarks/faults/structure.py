"""Changes to how a project is put together, and changes that begin to leak state."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from changes import Change

# Whether such a fault fails a test depends on which tests ran before it.
DEPEND_ON_ORDER = {
    *("lost copy", "lost clean-up", "new cache", "shared attribute", "leaked setting"),
    *("tests reversed", "tests renamed"),
}
_COPIES = {"copy", "deepcopy", "dict", "list", "set", "OrderedDict"}
_CLEANS = {"clear", "close", "discard", "pop", "remove", "reset"}
_LEAKS = (
    "__import__('warnings').simplefilter('error')",
    "__import__('os').chdir('/')",
    "__import__('decimal').getcontext().prec = 1",
    "__import__('sys').setrecursionlimit(70)",
)
_LEAKS_IN_TORCH = (
    "__import__('torch').set_grad_enabled(False)",
    "__import__('torch').set_default_dtype(__import__('torch').float64)",
)
_SHADOWED = ("decimal", "fractions", "ipaddress", "numbers", "pickle", "string", "uuid")


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.text = str(path), path.read_text()
        self.lines, self.tree = self.text.splitlines(keepends=True), ast.parse(self.text)

    def replace(self, kind: str, node: ast.AST, text: str, lines: range = range(0)) -> Change:
        start = self._offset(node.lineno, node.col_offset)
        end = self._offset(node.end_lineno, node.end_col_offset)
        changed = self.text[:start] + text + self.text[end:]
        where = f"{self.path}:{node.lineno}:{node.col_offset} -> {' '.join(text.split())[:60]}"
        return Change(kind, where, {self.path: changed}, lines)

    def splice(self, kind: str, span: range, lines: list[str], what: str = "") -> Change:
        text = "".join([*self.lines[: span.start - 1], *lines, *self.lines[span.stop - 1 :]])
        return Change(kind, f"{self.path}:{span.start} {what}".strip(), {self.path: text})

    def lines_of(self, node: ast.stmt) -> list[str]:
        return [self.lines[number - 1] for number in _span(node)]

    def _offset(self, line: int, column: int) -> int:
        before = self.lines[line - 1].encode()[:column].decode()
        return sum(map(len, self.lines[: line - 1])) + len(before)


def structural_changes(source: str, tests: list[str], uses_torch: bool) -> Iterator[Change]:
    paths = (path for path in sorted(Path(source).rglob("*.py")) if "tests" not in path.parts)
    sources, test_files = list(map(_File, paths)), [_File(Path(path)) for path in tests]
    helpers = {each for path in tests for each in Path(path).parent.glob("__init__.py")}
    texts = [*(file.text for file in sources), *(each.read_text() for each in sorted(helpers))]
    names = sorted({name for text in texts for name in re.findall(r'"([A-Z]+_[A-Z_]+)"', text)})
    leaks = [*_LEAKS, *_LEAKS_IN_TORCH * uses_torch]
    leaks += (f"__import__('os').environ[{name!r}] = '0'" for name in names)
    for file in sources:
        yield from _of_module(file)
        for node in ast.walk(file.tree):
            if isinstance(node, ast.ClassDef):
                yield from _of_class(file, node)
            elif isinstance(node, ast.FunctionDef):
                body = range(node.body[0].lineno, node.end_lineno + 1)
                leak = leaks[node.lineno % len(leaks)]
                for change in (*_of_function(file, node), *_leaks_of(file, node, leak)):
                    yield replace(change, lines=change.lines or body)
    for file in test_files:
        yield from _of_tests(file)
    for name in _SHADOWED:
        yield Change("shadowing file", name, {f"{Path(source).parent / name}.py": ""})


def _of_module(file: _File) -> Iterator[Change]:
    future = "from __future__ import annotations\n"
    for node in ast.walk(file.tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for gone in node.names:
                copy = ast.parse(ast.unparse(node)).body[0]
                copy.names = [each for each in copy.names if each.name != gone.name]
                text = ast.unparse(copy) if copy.names else "pass"
                change = file.replace("import removed", node, text)
                yield replace(change, where=f"{file.path}:{node.lineno} {gone.name}")
    if future not in file.text:
        yield file.splice("annotations postponed", range(1, 1), [future])
    for node in file.tree.body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            yield file.replace("name removed", node, "pass")


def _of_class(file: _File, node: ast.ClassDef) -> Iterator[Change]:
    for base in node.bases:
        yield file.replace("base removed", base, "object")
    for each in node.body:
        if isinstance(each, (ast.Assign, ast.AnnAssign)):
            yield file.replace("name removed", each, "pass")
        elif isinstance(each, ast.FunctionDef):
            blank = [" " * each.col_offset + "pass\n"]
            yield file.splice("method removed", _span(each), blank, each.name)


def _of_function(file: _File, node: ast.FunctionDef) -> Iterator[Change]:
    header, line = range(node.lineno, node.lineno + 1), file.lines[node.lineno - 1]
    renamed = line.replace(f"def {node.name}(", f"def {node.name}_2(")
    yield file.splice("function renamed", header, [renamed], node.name)
    for decorator in node.decorator_list:
        yield file.splice("decorator removed", _span(decorator), [], node.name)
    for first, second in pairwise(a for a in node.args.args if a.arg not in ("self", "cls")):
        both = ast.Name(lineno=first.lineno, col_offset=first.col_offset)
        both.end_lineno, both.end_col_offset = second.lineno, second.col_offset + len(second.arg)
        between = ast.get_source_segment(file.text, both)[len(first.arg) : -len(second.arg)]
        yield file.replace(
            "parameters swapped", both, second.arg + between + first.arg, _span(node)
        )
    for first, second in pairwise(node.body[bool(ast.get_docstring(node)) :]):
        span = range(_span(first).start, _span(second).stop)
        change = file.splice(
            "statements swapped", span, file.lines_of(second) + file.lines_of(first)
        )
        yield replace(change, lines=span)


def _leaks_of(file: _File, node: ast.FunctionDef, leak: str) -> Iterator[Change]:
    cache = " " * node.col_offset + "@__import__('functools').cache\n"
    yield file.splice("new cache", range(node.lineno, node.lineno), [cache], node.name)
    last = _span(node.body[-1]).start
    statement = " " * node.body[-1].col_offset + leak + "\n"
    yield file.splice("leaked setting", range(last, last), [statement], leak)
    for each in ast.walk(node):
        if isinstance(each, ast.Call) and _called(each) in _COPIES and not each.keywords:
            if len(each.args) == 1 or (not each.args and isinstance(each.func, ast.Attribute)):
                original = each.args[0] if each.args else each.func.value
                yield file.replace("lost copy", each, f"({ast.unparse(original)})")
        elif isinstance(each, ast.Expr) and _called(each.value) in _CLEANS:
            yield file.replace("lost clean-up", each, "pass")
        elif isinstance(each, ast.Try) and each.finalbody:
            yield file.replace("lost clean-up", each.finalbody[0], "pass")
        elif _sets_own_attribute(each):
            yield file.replace("shared attribute", each, f"type(self).{each.attr}")


def _of_tests(file: _File) -> Iterator[Change]:
    path = Path(file.path)
    for prefix in ("test_0", "test_z"):
        renamed = str(path.with_name(prefix + path.name.removeprefix("test")))
        yield Change("tests renamed", renamed, {file.path: None, renamed: file.text})
    tests = [each for each in file.tree.body if getattr(each, "name", "").lower()[:4] == "test"]
    lines = list(file.lines)
    for place, test in reversed(list(zip(tests, reversed(tests), strict=True))):
        lines[_span(place).start - 1 : _span(place).stop - 1] = file.lines_of(test)
    yield Change("tests reversed", file.path, {file.path: "".join(lines)})


def _sets_own_attribute(node: ast.AST) -> bool:
    is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_set and ast.unparse(node.value) == "self"


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _span(node: ast.AST) -> range:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first, node.end_lineno + 1)
