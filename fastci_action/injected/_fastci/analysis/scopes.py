"""Python's rules of scope, as far as they tell a local name from a module's."""

from __future__ import annotations

import ast
from functools import lru_cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LEFT_OUT = (ast.stmt, ast.expr_context, ast.operator, ast.cmpop)


@lru_cache(maxsize=4096)  # a function's statements are asked for again once its scope is known
def own_nodes(statement: ast.AST) -> list[ast.AST]:
    """The nodes of a statement, without those of the statements nested in it."""
    nodes = [statement]
    for node in nodes:
        for field in node._fields:
            value = getattr(node, field, None)
            for child in value if type(value) is list else (value,):
                if isinstance(child, ast.AST) and not isinstance(child, _LEFT_OUT):
                    nodes.append(child)
    return nodes


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """Empty ones too, so that two statements with the same header have as many."""
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [getattr(part, field) for part in parts for field in fields if hasattr(part, field)]


def _postpones_annotations(module: ast.AST) -> bool:
    imports = (each for each in ast.iter_child_nodes(module) if isinstance(each, ast.ImportFrom))
    return any(
        a.name == "annotations" for i in imports if i.module == "__future__" for a in i.names
    )


class Scope:
    def __init__(self, node: ast.AST, parent: Scope | None = None) -> None:
        self._parent, self.is_function = parent, isinstance(node, FUNCTIONS)
        self._locals: set[str] = set()
        self._globals: set[str] = set()
        self.declared: set[str] = set()  # global or nonlocal
        self.is_generator = False
        self._mutable_defaults: set[str] = set()
        self.parameters: set[str] = set()
        self.values: dict[str, list[ast.expr]] = {}  # that each local is set to, or drawn from
        self.postpones_annotations: bool = (
            parent.postpones_annotations if parent else _postpones_annotations(node)
        )
        if isinstance(node, FUNCTIONS):
            self.parameters = {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)}
            self._locals = set(self.parameters)
            self._scan(node.body)
            pairs = [
                *zip(reversed(node.args.args), reversed(node.args.defaults), strict=False),
                *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
            ]
            containers = (ast.Dict, ast.List, ast.Set, ast.Call)
            self._mutable_defaults = {a.arg for a, value in pairs if isinstance(value, containers)}

    def _scan(self, block: list[ast.stmt]) -> None:
        for statement in block:
            self._locals |= self.bound_by(statement)
            if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.For)):
                value = statement.iter if isinstance(statement, ast.For) else statement.value
                for name in self.bound_by(statement) if value else ():
                    self.values.setdefault(name, []).extend(filter(None, [value]))
            if isinstance(statement, (ast.Global, ast.Nonlocal)):
                self.declared.update(statement.names)
            if isinstance(statement, ast.Global):
                self._globals.update(statement.names)
            if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                yields = (ast.Yield, ast.YieldFrom)
                self.is_generator |= any(isinstance(each, yields) for each in own_nodes(statement))
                for nested in blocks_of(statement):
                    self._scan(nested)

    def depth_of(self, name: str) -> int:
        """How many functions out the name is bound, counting from 1; 0 if it is not local."""
        if name in self._globals or not self._parent:
            return 0
        if name in self._locals and name not in self.declared:
            return 1
        outer = self._parent.depth_of(name)
        return outer and outer + self.is_function

    def outlasts_a_call(self, local: str) -> bool:
        return self.depth_of(local) > 1 or local in self._mutable_defaults

    def is_shared(self, name: str) -> bool:
        """Whether binding the name here outlasts a call."""
        return not self.is_function or name in self._globals

    @staticmethod
    def bound_by(statement: ast.stmt) -> set[str]:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            return {statement.name}
        nodes = own_nodes(statement)
        loops = (each.target for each in nodes if isinstance(each, ast.comprehension))
        private = {id(part) for target in loops for part in ast.walk(target)}
        names = set()
        for node in nodes:
            if isinstance(node, ast.Name):
                if not isinstance(node.ctx, ast.Load) and id(node) not in private:
                    names.add(node.id)
            elif isinstance(node, ast.alias):
                names.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, (ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
                names.add(node.name)
        return names
