"""Asynchronous work that is never waited for, or whose result is used too early."""

import ast
import re
from collections.abc import Iterator

from fastci_hooks.collectives.findings import Finding
from fastci_hooks.collectives.operations import collective, starts_work
from fastci_hooks.collectives.scopes import (
    Scope,
    blocks_of,
    calls_in,
    dotted,
    evaluated_by,
    last_name,
)

# Calls after which work may be done although its handle was never asked.
_WAITS = re.compile(r"synchronize|barrier|wait|coalescing_manager")
_OF_VALUES = re.compile(r"[a-z]\w*_|item|tolist|cpu|numpy|clone|sum|mean|norm|max|min")


def unwaited_work(module: Scope) -> Iterator[Finding]:
    for scope in module.walk():
        blocks = [scope.node.body, *(b for each in scope.statements for b in blocks_of(each))]
        for block in blocks:
            for place, statement in enumerate(block):
                call, handle = _started(statement)
                if not call or not starts_work(call, scope):
                    continue
                if not _is_used(handle, scope) and not _waits_otherwise(call, scope):
                    message = f"nothing waits for this `{last_name(call)}`; call `.wait()` on it"
                    yield Finding("unwaited-work", call, message)
                elif handle:
                    yield from _early_uses(call, handle, block[place + 1 :], scope)


def _started(statement: ast.stmt) -> tuple[ast.Call | None, str]:
    """A call whose result goes nowhere but into a variable, and that variable if there is one."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(handle), "append"), [value])):
            pass
        case ast.Assign([ast.Name(handle)], value) | ast.AnnAssign(ast.Name(handle), _, value):
            pass
        case ast.Expr(value):
            handle = ""
        case _:
            return None, ""
    made = value.elt if isinstance(value, ast.ListComp) else value
    return made if isinstance(made, ast.Call) else None, handle


def _is_used(handle: str, scope: Scope, through_lists: bool = True) -> bool:
    """Other than by being put in a list that is itself never used."""
    if not handle:
        return False
    nodes = list(ast.walk(scope.node))
    uses = {each for each in nodes if isinstance(each, ast.Name) and each.id == handle}
    is_local = handle not in scope.parameters and any(type(u.ctx) is ast.Store for u in uses)
    for node in nodes:
        match node:
            case ast.Global(names) | ast.Nonlocal(names) if handle in names:
                is_local = False
            case ast.Assign([ast.Name(name)], value) if name == handle:
                is_local &= not isinstance(value, ast.Attribute | ast.Name | ast.Subscript)
            case ast.Call(ast.Attribute(ast.Name(name) as holder, "append" | "extend"), [item]):
                uses.discard(holder)
                if through_lists and item in uses and not _is_used(name, scope, False):
                    uses.discard(item)
    return not is_local or any(type(each.ctx) is ast.Load for each in uses)


def _waits_otherwise(work: ast.Call, scope: Scope) -> bool:
    for statement in scope.statements:
        if (statement.end_lineno or 0) < work.lineno:
            continue
        names = (last_name(call) for call in calls_in(statement) if call is not work)
        if any(_WAITS.search(name) and name != "wait" for name in names):
            return True
    return False


def _early_uses(
    work: ast.Call, handle: str, following: list[ast.stmt], scope: Scope
) -> Iterator[Finding]:
    """Looks only as far as the code runs straight on."""
    is_receiving = last_name(work) == "irecv" or collective(work, scope)
    if not (work.args and is_receiving and (result := dotted(work.args[0]))):
        return
    for statement in following:
        nodes = list(evaluated_by(statement))
        has_waited = any(_WAITS.search(last_name(each)) for each in calls_in(statement))
        if has_waited or blocks_of(statement) or handle in map(dotted, nodes):
            return
        for use in filter(None, map(_computed_with, nodes)):
            if dotted(use) == result:
                message = (
                    f"`{result}` is used while the `{last_name(work)}` on line {work.lineno} "
                    "may still be at work on it; wait for that first"
                )
                yield Finding("used-before-wait", use, message, work)
                return
        if isinstance(statement, ast.Assign) and result in map(dotted, statement.targets):
            return


def _computed_with(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.AugAssign(tensor) | ast.BinOp(tensor) | ast.Call(ast.Name("print"), [tensor]):
            return tensor
        case ast.Call(ast.Attribute(tensor, method)) if _OF_VALUES.fullmatch(method):
            return tensor
    return None
