"""A file's functions and names, and the definition behind a call, also in another file."""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError, OSError)
_MOST_REEXPORTS = 4


class Scope:
    """A module, class or function, without the definitions nested in it."""

    def __init__(
        self,
        node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef,
        path: Path,
        parent: "Scope | None" = None,
    ) -> None:
        self.node, self.path, self.parent = node, path, parent
        self.statements = list(statements_in(node.body))
        self.inner = [Scope(s, path, self) for s in self.statements if isinstance(s, DEFINITIONS)]

    def walk(self) -> Iterator["Scope"]:
        yield self
        for each in self.inner:
            yield from each.walk()

    @property
    def owner(self) -> "Scope | None":
        """The class that `self` is of."""
        return self if isinstance(self.node, ast.ClassDef) else self.parent and self.parent.owner

    def qualified(self, node: ast.expr) -> str:
        """`dist.barrier` is `torch.distributed.barrier`, if it was imported so."""
        first, dot, rest = dotted(node).partition(".")
        binder = self._binder(first)
        source = binder._bindings[first][0] if binder else None
        return (source if isinstance(source, str) else first) + dot + rest

    def is_loop_variable(self, name: str) -> bool:
        return name in self._bindings and isinstance(self._bindings[name][-1], ast.For)

    def value_of(self, node: ast.expr) -> "tuple[ast.expr, Scope] | None":
        """What a name or an attribute of `self` stands for, if it is set only once."""
        name = dotted(node)
        if name.startswith("self.") and self.owner:
            binders = self.owner.inner
        else:
            binders = [binder] if (binder := self._binder(name)) else []
        match [(value, each) for each in binders for value in each._bindings.get(name, ())]:
            case [(ast.expr() as value, scope)]:
                return value, scope
        return None

    def definition_of(self, callee: ast.expr) -> "Scope | None":
        first, _, rest = dotted(callee).partition(".")
        if first in ("self", "cls") and self.owner:
            return self.owner._member(rest)
        binder = self._binder(first)
        return binder and binder._member(dotted(callee))

    def _member(self, name: str, hops: int = _MOST_REEXPORTS) -> "Scope | None":
        first, dot, rest = name.partition(".")
        match self._bindings.get(first):
            case [Scope() as defined]:
                return defined._member(rest, hops) if rest else defined
            case [str(source)] if hops:
                module, member = _imported(source + dot + rest, self.path.parent)
                return module and module._member(member, hops - 1)
        return None

    def _binder(self, name: str) -> "Scope | None":
        if name in self._bindings:
            return self
        outer = self.parent
        while outer and isinstance(outer.node, ast.ClassDef):
            outer = outer.parent
        return outer and outer._binder(name)

    @cached_property
    def _bindings(self) -> dict[str, list[object]]:
        """What sets each name: a value, an imported name, a definition or else the statement."""
        bound: dict[str, list[object]] = defaultdict(list)
        for name in self.parameters:
            bound[name].append(self.node)
        for statement in self.statements:
            for name, source in _bound_by(statement):
                bound[name].append(source)
        for each in self.inner:
            bound[getattr(each.node, "name", "")].append(each)
        return dict(bound)

    @property
    def parameters(self) -> list[str]:
        if not isinstance(self.node, FUNCTIONS):
            return []
        return [each.arg for each in ast.walk(self.node.args) if isinstance(each, ast.arg)]


@cache
def module_at(path: Path) -> Scope:
    """Raises one of `UNREADABLE`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of invalid escapes in the user's strings
        return Scope(ast.parse(path.read_bytes()), path)


def dotted(node: ast.AST) -> str:
    """`a.b.c`; what is no name, as in `f().b`, is left empty."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    return dotted(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, DEFINITIONS) or not {"body", "cases"}.intersection(statement._fields):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    blocks = (getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody"))
    return [block for block in blocks if block]


def statements_in(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements_in(inner)


def evaluated_by(node: ast.AST) -> Iterator[ast.AST]:
    """The expressions in it, but for those in nested statements and lambdas."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.Lambda | ast.expr_context):
            yield from evaluated_by(child)


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in evaluated_by(node) if isinstance(each, ast.Call)]


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, object]]:
    match statement:
        case ast.Import(names):
            for each in names:
                top = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (top, top)
        case ast.ImportFrom(module, names, level):
            package = "." * level + (f"{module}." if module else "")
            yield from ((each.asname or each.name, package + each.name) for each in names)
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpacked(target, value, statement)
        case ast.AnnAssign(target, _, ast.expr() as value):
            yield dotted(target), value
        case ast.For(target) | ast.AugAssign(target):
            yield from _unpacked(target, None, statement)


def _unpacked(
    target: ast.expr, value: ast.expr | None, statement: ast.stmt
) -> Iterator[tuple[str, object]]:
    if isinstance(target, ast.Tuple):
        values = value.elts if isinstance(value, ast.Tuple) else []
        for place, each in enumerate(target.elts):
            part = values[place] if len(values) == len(target.elts) else None
            yield from _unpacked(each, part, statement)
    elif name := dotted(target):
        yield name, value or statement


@cache
def _imported(name: str, folder: Path) -> tuple[Scope | None, str]:
    """The project's file that `name` is in, and the rest of the name."""
    parts, level = name.lstrip(".").split("."), len(name) - len(name.lstrip("."))
    above = [folder, *folder.parents]
    if level:
        roots = above[level - 1 : level]
    else:
        inside = (each for each in above if each.is_relative_to(Path.cwd()))
        roots = [each for each in inside if not (each / "__init__.py").exists()]
        roots += [Path.cwd(), Path.cwd() / "src"]
    for root in roots:
        for length in range(len(parts) - 1, -1 if level else 0, -1):
            stem = root.joinpath(*parts[:length])
            for file in (stem / "__init__.py", Path(f"{stem}.py")):
                try:
                    return module_at(file), ".".join(parts[length:])
                except UNREADABLE:
                    continue
    return None, ""
