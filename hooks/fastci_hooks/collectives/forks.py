"""The places where ranks part ways, and the code that each way alone can reach."""

import ast
from typing import NamedTuple

from fastci_hooks.collectives.ranks import WORLD, Split, is_first_only, split_by
from fastci_hooks.collectives.scopes import Scope, blocks_of, last_name

# The code that may yet run. None where all ways end in an error, which hangs nobody.
_Ahead = frozenset[ast.AST] | None
_NOTHING: frozenset[ast.AST] = frozenset()


class Fork(NamedTuple):
    check: ast.expr
    split: Split
    if_true: frozenset[ast.AST]
    if_false: frozenset[ast.AST]
    is_plain: bool = False  # each statement runs exactly once


def forks_in(scope: Scope) -> list[Fork]:
    flow = _Flow(scope)
    everything = flow.before_block(scope.node.body, _NOTHING, _NOTHING) or _NOTHING
    for decorator in filter(is_first_only, getattr(scope.node, "decorator_list", ())):
        flow.forks.append(Fork(decorator, Split(WORLD), everything, _NOTHING))
    return flow.forks


class _Flow:
    """Goes through a scope backwards, so that an early return counts as an `else` would."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.forks: list[Fork] = []

    def fork(self, check: ast.expr, one: _Ahead, other: _Ahead, is_plain: bool = False) -> None:
        if one is not None and other is not None and (split := split_by(check, self._scope)):
            self.forks.append(Fork(check, split, one - other, other - one, is_plain))

    def before_block(self, block: list[ast.stmt], after: _Ahead, after_loop: _Ahead) -> _Ahead:
        for statement in reversed(block):
            after = self._past_head(statement, after, after_loop)
            after = None if after is None else after | {statement}
            self._fork_at_value(statement)
        return after

    def _past_head(self, statement: ast.stmt, after: _Ahead, after_loop: _Ahead) -> _Ahead:
        match statement:
            case ast.Return():
                return _NOTHING
            case ast.Raise() | ast.Assert(ast.Constant(False)):
                return None
            case ast.Break() | ast.Continue():
                return after_loop
            case ast.Expr(ast.Call(_, status) as call) if last_name(call) in ("exit", "_exit"):
                return None if status and ast.unparse(status[0]) != "0" else _NOTHING
            case ast.If(test, body, orelse):
                one, other = (self.before_block(each, after, after_loop) for each in (body, orelse))
                is_plain = all(isinstance(each, ast.Expr | ast.Assign) for each in body + orelse)
                self.fork(test, one, other, is_plain)
                return _either(one, other)
            case ast.For() | ast.While():
                after = self.before_block(statement.orelse, after, after_loop)
                after = _NOTHING if after is None else after
                inside = self.before_block(statement.body, after, after)
                self._fork_at_loop(statement, inside, after)
                return _either(inside, after)
            case ast.With(_, body):
                return self.before_block(body, after, after_loop)
            case ast.Try(body, handlers, orelse, finalbody):
                after = self.before_block(finalbody, after, after_loop)
                ways = [body + orelse, *(each.body for each in handlers)]
                return _either(*(self.before_block(each, after, after_loop) for each in ways))
        ways = blocks_of(statement)
        return _either(after, *(self.before_block(each, after, after_loop) for each in ways))

    def _fork_at_loop(self, loop: ast.For | ast.While, inside: _Ahead, after: _Ahead) -> None:
        match loop:
            case ast.While(test):
                self.fork(test, inside, after)
            case ast.For(_, ast.Call(ast.Name("range"), [count])):
                self.fork(count, inside, after)

    def _fork_at_value(self, statement: ast.stmt) -> None:
        match getattr(statement, "value", None):
            case ast.IfExp(test, body, orelse):
                self.fork(test, frozenset([body]), frozenset([orelse]))
            case ast.BoolOp(ast.And(), [test, *rest]):
                self.fork(test, frozenset(rest), _NOTHING)
            case ast.BoolOp(ast.Or(), [test, *rest]):
                self.fork(test, _NOTHING, frozenset(rest))


def _either(*ways: _Ahead) -> _Ahead:
    alive = [way for way in ways if way is not None]
    return _NOTHING.union(*alive) if alive else None
