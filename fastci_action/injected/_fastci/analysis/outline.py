"""Reduces a module's syntax tree to what selection needs. `source/outline.py` has the types.

A statement's fingerprint covers its own syntax and not the statements nested in it, nor its
position, comments or docstring.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any, TypeGuard

from _fastci.analysis.scopes import FUNCTIONS, Scope, blocks_of, own_nodes

_MUTATORS = (
    *("add", "append", "clear", "discard", "extend", "insert", "pop", "put", "register"),
    *("remove", "setdefault", "sort", "update"),
)
_LOOK_UP_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "object", "multiple"}
_IMPORT_BY_NAME = {"import_module", "__import__", "importorskip", "find_spec"}
_IMPORT_BY_PATH = {"spec_from_file_location", "SourceFileLoader"}
_LOCATE = {"inspect.getfile", "inspect.getabsfile", "inspect.getsourcefile"}
_READ_EVERY_GLOBAL = {"globals", "eval", "exec"}
_SHOW_DOCSTRING = {"callback", "command", "group", "tool"}  # as help, in click and its like
_OBJECTS = (ast.Call, ast.Dict, ast.DictComp, ast.List, ast.ListComp, ast.Set, ast.SetComp)
_GIVE_NO_COPY = {"get", "items", "setdefault", "values"}
_LONGEST_STRING = 2000  # that is searched for names
_QUOTED = re.compile(r"[\w-]*(?:[.:]+[\w-]+)+")
_LARGEST_COUNT = 4  # a larger integer is more likely a size than an index or a power
_MAKE_CONSTANTS = {
    "NewType",
    "ParamSpec",
    "TypeVar",
    "compile",
    "frozenset",
    "namedtuple",
    "object",
}
_OF_SETS = {"set", "Set", "frozenset", "hash", "union", "intersection", "difference"}
_PLAIN_DECORATORS = {"classmethod", "property", "staticmethod"}


def outline(source: bytes) -> dict[str, Any]:
    tree = ast.parse(source)
    return {"doc": _doc(tree), "body": _block(_without_doc(tree), Scope(tree))}


def _block(nodes: Sequence[ast.stmt], scope: Scope) -> list[dict[str, Any]]:
    statements = []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            statements += [_import(node, alias, scope) for alias in node.names]
        else:
            statements.append(_statement(node, scope))
    return [{key: value for key, value in each.items() if value} for each in statements]


def _import(node: ast.Import | ast.ImportFrom, alias: ast.alias, scope: Scope) -> dict[str, Any]:
    """One for each name, so that adding a name to the statement leaves the others alone."""
    if isinstance(node, ast.ImportFrom):
        target = loads = "." * node.level + ".".join(filter(None, (node.module, alias.name)))
    else:
        loads = alias.name
        target = loads if alias.asname else loads.partition(".")[0]
    name = alias.asname or (alias.name if isinstance(node, ast.ImportFrom) else target)
    return {
        "kind": "import",
        "name": name,
        "starts": [(node.lineno, node.end_lineno)],
        "last": node.end_lineno,
        "fingerprint": _hash((name, target, loads)),
        "target": target,
        "loads": loads,
        "binds": [name] if scope.is_shared(name) else [],
    }


def _statement(node: ast.stmt, scope: Scope) -> dict[str, Any]:
    nodes = own_nodes(node)
    blocks = blocks_of(node)
    inner, doc = scope, ""
    extra: object = None
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        inner, blocks, doc = Scope(node, scope), [_without_doc(node)], _doc(node)
        extra = inner.is_generator, sorted(inner.declared)
    if scope.postpones_annotations and any(_annotations(node)):
        extra = extra, "they are strings"
    decorators = getattr(node, "decorator_list", [])
    called = [_dotted(getattr(each, "func", each)) or "?" for each in decorators]
    shown = doc if any(each.rpartition(".")[2] in _SHOW_DOCSTRING for each in called) else ""
    names = [each for each in nodes if isinstance(each, ast.Name)]
    # A new local variable changes what an untouched statement elsewhere in the function means.
    meanings = [scope.depth_of(each.id) for each in names]
    return {
        "kind": _kind(node),
        "name": getattr(node, "name", "") if inner is not scope else "",
        "starts": _starts(node),
        "last": node.end_lineno,
        "fingerprint": _hash((_syntax(node), meanings, extra, shown)),
        "doc": doc,
        "binds": sorted(filter(scope.is_shared, Scope.bound_by(node))),
        "decorators": called,
        "decoration": _hash((_syntax(decorators), shown)) if decorators else "",
        "outermost_call": _dotted(getattr(node.value, "func", node))
        if isinstance(node, ast.Expr)
        else "",
        "has_defaults": isinstance(node, FUNCTIONS)
        and any([*node.args.defaults, *node.args.kw_defaults]),
        "is_lazy": isinstance(node, ast.AsyncFunctionDef)
        or (isinstance(node, FUNCTIONS) and inner.is_generator),
        "blocks": [_block(block, inner) for block in blocks],
        **_references(node, nodes, scope),
    }


def _kind(node: ast.stmt) -> str:
    if isinstance(node, FUNCTIONS):
        return "def"
    if isinstance(node, ast.ClassDef):
        return "class"
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return "other" if node.orelse else "main"
    if hasattr(node, "handlers"):
        return "try"
    if isinstance(node, ast.Expr):
        return "silent" if isinstance(node.value, ast.Constant) else "expression"
    is_declaration = isinstance(node, ast.AnnAssign) and not node.value
    return "silent" if is_declaration or isinstance(node, (ast.Global, ast.Nonlocal)) else "other"


def _references(node: ast.stmt, nodes: list[ast.AST], scope: Scope) -> dict[str, Any]:
    reads, hints, calls, writes, attributes, names, dynamic = (set[str]() for _ in range(7))
    strings: set[str] = set()
    followed: set[str] = set()
    inside_a_chain = {id(each.value) for each in nodes if isinstance(each, ast.Attribute)}
    # A module that is only located gives none of its names away.
    located = {id(each.args[0]) for each in nodes if _locates(each)}
    annotations = [part for each in _annotations(node) for part in ast.walk(each)]
    unread = set(map(id, annotations)) if _is_never_evaluated(node, scope) else set()
    hinted = set(map(id, annotations)) if _only_hints(node) else set()

    def add(found: set[str], expression: ast.AST) -> None:
        chain = _dotted(expression)
        if chain and not scope.depth_of(chain.partition(".")[0]):
            found.add(chain + ".__file__" * (id(expression) in located))

    def write(target: ast.AST, in_place: bool) -> None:
        chain = _dotted(_container(target))
        if of_class := re.match(r"(type\(self\)|self\.__class__)(\.\w+)", ast.unparse(target)):
            chain = f"cls{of_class[2]}"
        root = chain.partition(".")[0]
        if chain and (root in ("self", "cls") or not scope.depth_of(root)):
            writes.add(chain + ".[]" * (in_place and root == "self"))
        elif chain and scope.outlasts_a_call(root):
            writes.add("^")
        elif chain and root not in followed:
            followed.add(root)
            writes.update("@" * (root in scope.parameters))
            for value in scope.values.get(root, ()):
                for original in _aliased(value):
                    write(original, in_place=True)

    for each in (each for each in nodes if id(each) not in unread):
        if isinstance(each, (ast.Name, ast.Attribute)):
            word = each.id if isinstance(each, ast.Name) else each.attr
            is_read = isinstance(each.ctx, ast.Load) or isinstance(
                node, (ast.AugAssign, ast.Delete)
            )
            (attributes if is_read and isinstance(each, ast.Attribute) else names).add(word)
            if is_read and id(each) not in inside_a_chain:
                add(hints if id(each) in hinted else reads, each)
            is_nonlocal = isinstance(each, ast.Name) and scope.depth_of(word) > 1
            if not isinstance(each.ctx, ast.Load) and (
                isinstance(each, ast.Attribute) or is_nonlocal
            ):
                write(each, in_place=not _dotted(each))
        elif isinstance(each, ast.Subscript):
            if not isinstance(each.ctx, ast.Load):
                write(each, in_place=True)
            elif _dotted(each.value) == "sys.modules":
                dynamic.add(_module_named(each.slice))
        elif isinstance(each, ast.keyword) and each.arg:
            names.add(each.arg)
        elif isinstance(each, ast.Constant) and isinstance(each.value, str):
            strings.update(_words_in(each.value))
            if (
                len(each.value) < 200
                and each.value.strip(".")  # "." stands for the module's own names
                and each.value.replace(".", "_").replace(":", "_").isidentifier()
            ):
                (dynamic if "." in each.value else names).add(each.value.replace(":", "."))
        elif isinstance(each, ast.Call):
            add(calls, each.func)
            word = getattr(each.func, "attr", None) or getattr(each.func, "id", "")
            gives_copy = word == "update" and isinstance(node, ast.Assign) and node.value is each
            if (
                isinstance(each.func, ast.Attribute)
                and word.startswith(_MUTATORS)
                and not gives_copy
            ):
                write(each.func.value, in_place=True)
            if word in _LOOK_UP_BY_NAME and len(each.args) > 1:
                attributes.add(_text(each.args[1]) or "*")
                if word in ("setattr", "delattr"):
                    write(each.args[0], in_place=False)
            elif word in _IMPORT_BY_NAME and each.args:
                dynamic.add(_module_named(each.args[0]))
            elif word in _IMPORT_BY_PATH:
                dynamic.add("*")
            elif word in _READ_EVERY_GLOBAL and isinstance(each.func, ast.Name):
                dynamic.add(".")
    for decorator in getattr(node, "decorator_list", ()):
        add(calls, decorator)
    for quoted in filter(None, map(_text, () if unread else annotations)):
        (hints if _only_hints(node) else reads).update(re.findall(r"[^\W\d][\w.]*", quoted))
    return {
        "reads": sorted(reads),
        "hints": sorted(hints),
        "calls": sorted(calls),
        "writes": sorted(writes),
        "attributes": sorted(attributes),
        "names": sorted(names),
        "only_called": sorted(_only_called(nodes)),
        "dynamic": sorted(dynamic),
        "strings": sorted(strings),
        "makes_object": isinstance(node, (ast.Assign, ast.AnnAssign))
        and any(isinstance(each, _OBJECTS) for each in nodes)
        and _dotted(getattr(node.value, "func", node)).rpartition(".")[2] not in _MAKE_CONSTANTS,
        "is_choice": isinstance(node, (ast.If, ast.While)),
        "has_sides": any(isinstance(each, (ast.IfExp, ast.BoolOp)) for each in nodes),
        "integers": sorted({each.value for each in nodes if _is_small_integer(each)}),
        "has_limit": any(_is_limit(each) for each in nodes),
        "has_set": _has_set(nodes),
    }


def _has_set(nodes: list[ast.AST]) -> bool:
    """One whose order may show. That of a set which is only compared or sorted does not."""
    found, unordered = set[int](), set[int]()
    for each in nodes:
        word = getattr(each, "attr", None) or getattr(each, "id", "")
        if word in _OF_SETS or isinstance(each, (ast.Set, ast.SetComp)):
            found.add(id(each))
        elif isinstance(each, ast.BinOp) and any(map(_is_keys, (each.left, each.right))):
            return True
        elif isinstance(each, ast.Compare):
            parts = (each.left, *each.comparators)
            unordered.update(id(getattr(part, "func", part)) for part in parts)
        elif isinstance(each, ast.Call) and _dotted(each.func) in ("len", "sorted"):
            parts = () if each.keywords else tuple(each.args)
            unordered.update(id(getattr(part, "func", part)) for part in parts)
    return bool(found - unordered)


def _is_keys(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "keys"


def _only_called(nodes: list[ast.AST]) -> set[str]:
    callees = {id(each.func) for each in nodes if isinstance(each, ast.Call)}
    called, taken = set[str](), set[str]()
    for each in nodes:
        word = getattr(each, "attr", None) or getattr(each, "id", "")
        if isinstance(each, ast.Call) and len(each.args) > 1:
            function = getattr(each.func, "attr", None) or getattr(each.func, "id", "")
            word = (_text(each.args[1]) or "*") if function in _LOOK_UP_BY_NAME else ""
        (called if id(each) in callees else taken).add(word or _text(each))
    return called - taken - {""}


def _words_in(text: str) -> list[str]:
    """Those that may name a file, a folder, or something in a module."""
    if len(text) > _LONGEST_STRING or not text.replace("\n", "").replace("\t", "").isprintable():
        return []
    parts = text.split("/") if len(text.split()) == 1 else []
    return [*filter(None, parts), *_QUOTED.findall(text)]


def _aliased(value: ast.AST) -> list[ast.AST]:
    """What an expression gives the very object of, or one from inside."""
    if isinstance(value, (ast.BoolOp, ast.IfExp)):
        choices = value.values if isinstance(value, ast.BoolOp) else [value.body, value.orelse]
        return [each for choice in choices for each in _aliased(choice)]
    if isinstance(value, ast.Subscript):
        return [] if isinstance(value.slice, ast.Slice) else _aliased(value.value)
    if isinstance(value, ast.Call):
        if isinstance(value.func, ast.Attribute):
            return _aliased(value.func.value) if value.func.attr in _GIVE_NO_COPY else []
        return [value] if not value.args and _dotted(value.func).lstrip("_")[:3] == "get" else []
    return [value] if _dotted(value) else []


def _locates(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and bool(node.args) and _dotted(node.func) in _LOCATE


def _annotations(node: ast.stmt) -> Iterator[ast.AST]:
    if isinstance(node, FUNCTIONS):
        arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
        yield from filter(None, (node.returns, *(each.annotation for each in arguments)))
    elif isinstance(node, ast.AnnAssign):
        yield node.annotation


def _is_never_evaluated(node: ast.stmt, scope: Scope) -> bool:
    """Of its annotation. Python keeps none that is on an assignment in a function."""
    if not isinstance(node, ast.AnnAssign) or not scope.is_function:
        return False
    return scope.postpones_annotations or bool(node.simple)


def _only_hints(node: ast.stmt) -> bool:
    """Whether nothing acts on its annotations at import. A decorator or a class body may."""
    return (
        isinstance(node, FUNCTIONS) and set(map(_dotted, node.decorator_list)) <= _PLAIN_DECORATORS
    )


def _is_small_integer(node: ast.AST) -> TypeGuard[Any]:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value < 1 << 32


def _is_limit(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int and node.value > _LARGEST_COUNT
    if isinstance(node, (ast.BinOp, ast.AugAssign)):  # a schedule stays flat for the first steps
        return isinstance(node.op, (ast.FloorDiv, ast.Mod))
    if not isinstance(node, ast.Compare):
        return False
    ordered = any(isinstance(op, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) for op in node.ops)
    return ordered or any(type(getattr(part, "value", None)) is int for part in ast.walk(node))


def _module_named(expression: ast.AST) -> str:
    """ "." for the module itself, and "*" if it could be any."""
    if _dotted(expression) == "__name__":
        return "."
    name = _text(expression)
    return name if name and not name.startswith(".") else "*"


def _text(expression: ast.AST) -> str:
    value = expression.value if isinstance(expression, ast.Constant) else None
    return value if isinstance(value, str) and value.isprintable() else ""


def _container(expression: ast.AST) -> ast.AST:
    """`table` in `table[a].b`, in `table.setdefault(a, [])` and in `table().b`."""
    while not _dotted(expression):
        if isinstance(expression, (ast.Subscript, ast.Attribute)):
            expression = expression.value
        elif isinstance(expression, ast.Call):
            expression = getattr(expression.func, "value", expression.func)
        else:
            break
    return expression


def _dotted(expression: ast.AST) -> str:
    if isinstance(expression, ast.Attribute):
        owner = _dotted(expression.value)
        return owner and f"{owner}.{expression.attr}"
    return expression.id if isinstance(expression, ast.Name) else ""


def _syntax(value: Any) -> Any:
    if isinstance(value, list):
        nested = bool(value) and isinstance(value[0], ast.stmt)
        return [] if nested else [_syntax(item) for item in value]
    if isinstance(value, ast.Constant):
        return (ascii(value.value),)
    if isinstance(value, ast.Name):  # the commonest by far; its place says how it is used
        return value.id
    if isinstance(value, ast.AST):
        return [type(value).__name__, *[_syntax(getattr(value, f, None)) for f in value._fields]]
    return value


def _starts(node: Any) -> list[tuple[int, int]]:
    def header(first: int, inside: Any) -> tuple[int, int]:
        return first, max(first, _first_line(inside) - 1)

    if isinstance(node, ast.Match):
        cases = [header(case.pattern.lineno, case.body[0]) for case in node.cases]
        return [header(node.lineno, node.cases[0].pattern), *cases]
    if not hasattr(node, "body"):
        return [(node.lineno, node.end_lineno)]
    decorators = [(each.lineno, each.end_lineno) for each in getattr(node, "decorator_list", ())]
    clauses = [node, *getattr(node, "handlers", ())]
    return [*decorators, *(header(each.lineno, each.body[0]) for each in clauses)]


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _doc(node: Any) -> str:
    text = ast.get_docstring(node)
    return "" if text is None else _hash(text)


def _without_doc(node: Any) -> list[ast.stmt]:
    body: list[ast.stmt] = node.body
    return body if ast.get_docstring(node) is None else body[1:]


def _hash(value: object) -> str:
    return blake2b(ascii(value).encode(), digest_size=8).hexdigest()
