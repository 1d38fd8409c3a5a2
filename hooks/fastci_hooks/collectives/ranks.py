"""Which expressions differ from rank to rank."""

import ast
import re
from typing import NamedTuple

from fastci_hooks.collectives.scopes import Scope, last_name

# An axis is what a rank counts within: the world, a named group, or something unknown.
WORLD, _UNKNOWN = "", "?"
FIRST, _OTHERS = "first", "others"

_RANK = re.compile(
    r"""_*(get_)?((my|this|cur|curr|current|self|dist|ddp|process|global|world)_)*
    (?P<axis>(local|node|machine|group|[dtpces]p|mp|\w*parallel|pipeline)_)?
    (rank(_id)?|process_index)(_safe)?""",
    re.VERBOSE | re.IGNORECASE,
)
_IS_FIRST = re.compile(
    r"""_*(is_)?((global|world)_)?(?P<axis>local_)?
    ((main|master)_process | process_zero | (?<=is_global_)zero
    | (?<=_)rank_?(0|zero) | (?<=is_)(main|master|chief)(_rank)?)""",
    re.VERBOSE | re.IGNORECASE,
)
_IS_SOME = re.compile(r"is_(pipeline_|pp_)?(first|last)_(stage|rank|process)")
_FIRST_ONLY = re.compile(r"rank_?(zero|0)_only|on_(local_)?main_process|(master|main)_only")
_FILLER = {"get", "group", "pg", "process", "rank", ""}
_DEEPEST = 4  # names followed to their values


class Split(NamedTuple):
    """How a condition divides the ranks. Sides are equal where they hold the same ranks."""

    axis: str
    true: str = FIRST
    false: str = _OTHERS

    def flipped(self) -> "Split":
        return Split(self.axis, self.false, self.true)


def split_by(test: ast.expr, scope: Scope, depth: int = _DEEPEST) -> Split | None:
    """None if, as far as the source shows, all ranks agree on it."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            split = split_by(operand, scope, depth)
            return split and split.flipped()
        case ast.BoolOp(_, values):
            splits = [split for each in values if (split := split_by(each, scope, depth))]
            return _some(test) if len(splits) > 1 else next(iter(splits), None)
        case ast.Compare(left, [operator], [right]):
            for rank, other in ((left, right), (right, left)):
                if (axis := axis_of(rank, scope, depth)) is not None:
                    return _compared(test, axis, operator, other)
            return None
    if named := _IS_FIRST.fullmatch(last_name(test)):
        return Split(_axis_named(named["axis"] or ""))
    if _IS_SOME.fullmatch(last_name(test)):
        return _some(test)
    if (axis := axis_of(test, scope, depth)) is not None:
        return Split(axis).flipped()
    meaning = _meaning(test, scope) if depth else None
    return meaning and split_by(*meaning, depth - 1)


def axis_of(node: ast.expr, scope: Scope, depth: int = _DEEPEST) -> str | None:
    """None unless it is the rank of this process, or is computed from that."""
    match node:
        case ast.Call(ast.Name("int"), [inner]):
            return axis_of(inner, scope, depth)
        case ast.Subscript(source, ast.Constant(str(key))) | ast.Call(
            source, [ast.Constant(str(key)), *_]
        ) if "env" in ast.unparse(source):
            return {"RANK": WORLD, "SLURM_PROCID": WORLD, "LOCAL_RANK": "local"}.get(key)
        case ast.BinOp(left, _, right):
            is_computed = any(axis_of(each, scope, depth) is not None for each in (left, right))
            return _UNKNOWN if is_computed else None
        case ast.IfExp(test, body):
            return _UNKNOWN if split_by(test, scope, depth) else axis_of(body, scope, depth)
        case ast.Name(name) if scope.is_loop_variable(name):
            return None
    named = _RANK.fullmatch(last_name(node))
    if named and isinstance(node, ast.Call):
        return _axis_of_call(node, named["axis"] or "")
    if depth and (meaning := _meaning(node, scope)):
        axis = axis_of(*meaning, depth - 1)
        if axis is not None or last_name(meaning[0]) in ("len", "dim", "ndim", "matrix_rank"):
            return axis
    return named and _axis_named(named["axis"] or "")


def group_axis(group: ast.expr) -> str:
    """`tp_group` has the axis of `tp_rank`."""
    return _axis_named(last_name(group)) or ast.unparse(group)


def is_first_only(decorator: ast.expr) -> bool:
    return bool(_FIRST_ONLY.fullmatch(last_name(decorator)))


def _compared(test: ast.Compare, axis: str, operator: ast.cmpop, other: ast.expr) -> Split | None:
    bound = ast.unparse(other)
    if other is test.left:
        mirrored = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}
        operator = mirrored.get(type(operator), type(operator))()
    is_negative = isinstance(operator, ast.NotEq | ast.NotIn | ast.Gt | ast.GtE)
    excludes_bound = isinstance(operator, ast.Lt | ast.GtE)
    # -1 and None stand for "not distributed", on which all ranks agree.
    if bound in ("-1", "None") or (bound == "0" and excludes_bound):
        return None
    numbers = set(re.findall(r"-?\w+", bound)) - {"-1"}
    if numbers == {"1" if excludes_bound else "0"} and axis != _UNKNOWN:
        split = Split(axis)
    else:
        is_one = isinstance(operator, ast.Eq | ast.NotEq)  # a range or a list may be a group's
        split = Split(axis if is_one else _UNKNOWN, bound, f"not {bound}")
    return split.flipped() if is_negative else split


def _some(test: ast.expr) -> Split:
    return Split(_UNKNOWN, ast.unparse(test), f"not {ast.unparse(test)}")


def _axis_of_call(call: ast.Call, prefix: str) -> str:
    groups = [*call.args, *(each.value for each in call.keywords)]
    if isinstance(call.func, ast.Attribute) and re.search("group|pg", last_name(call.func.value)):
        groups.append(call.func.value)
    return _axis_named(prefix) or (group_axis(groups[0]) if groups else WORLD)


def _axis_named(name: str) -> str:
    if name == "group_":
        return _UNKNOWN
    return "_".join(word for word in name.lower().split("_") if word not in _FILLER)


def _meaning(node: ast.expr, scope: Scope) -> tuple[ast.expr, Scope] | None:
    """The value of a name, or what a function or a property of one statement returns."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
        return None
    if isinstance(node, ast.Call):
        function = scope.definition_of(node.func)
    elif value := scope.value_of(node):
        return value
    else:
        function = scope.definition_of(node) if isinstance(node, ast.Attribute) else None
    match function and [each for each in function.statements if not isinstance(each, ast.Expr)]:
        case [ast.Return(ast.expr() as returned)] if function:
            return returned, function
    return None
