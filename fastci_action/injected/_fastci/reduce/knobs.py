"""Finds the sizes that a test passes in: literals in its module, and values in its objects."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

_KNOB = re.compile(
    r"(.*_)?(hidden|embed|embedding|model|ffn|intermediate|batch|vocab|dataset|block)_(size|dim)"
    r"|(.*_)?(seq|sequence|context)_(len|length)|seqlen|d_model|d_ff|n_embd|hidden|bsz|num_tokens"
    r"|(.*_|n)?(layers?|steps|epochs|iters?|iterations|samples|batches|trials)|(.*_)?depth"
)
_LEAST_WIDTH = 32  # `dim` is a width from here on, and an axis below
_FLAG = re.compile(r"--([a-z][\w-]*)[= ](\d+)(?![\w.])")
_COUNTERS = {"step": "steps", "epoch": "epochs", **dict.fromkeys(("_", "i", "it"), "iterations")}
_CONFIG = re.compile(r"Config|Arg|Namespace|Options|Params|Settings")
_SET_UP = ("setUp", "setup_method")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Size(NamedTuple):
    """An integer with a name, and the means to put another in its place."""

    written: str
    value: int
    put: Callable[[int], None]

    @property
    def name(self) -> str:
        return normalised(self.written)


def normalised(name: str) -> str:
    return name.lower().replace("-", "_").strip("_")


def knobs_of(
    function: Any, parameters: dict[str, Any], declared: Collection[str], pinned: Collection[str]
) -> dict[str, int]:
    namespace = function.__globals__
    code, names = _reached(parse(function.__code__.co_filename), function.__code__.co_firstlineno)
    sizes = [size for node in code for size in in_source(node, namespace)]
    sizes += in_objects(parameters, namespace)
    sizes += in_objects({name: namespace[name] for name in names & namespace.keys()}, namespace)
    values: dict[str, set[int]] = {}
    for size in sizes:
        is_knob = _KNOB.fullmatch(size.name) or (size.name == "dim" and size.value >= _LEAST_WIDTH)
        if (is_knob or size.name in declared) and size.name not in pinned:
            values.setdefault(size.name, set()).add(size.value)
    # A name with two values is no size: the test compares them.
    return {name: found.pop() for name, found in values.items() if len(found) == 1}


def parse(filename: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(filename)))


def _reached(module: ast.Module, first_line: int) -> tuple[list[ast.AST], set[str]]:
    """The test's code, what it names in its module and class, and so on; and those names."""
    known = [each for each in module.body if isinstance(each, (*_DEFINITIONS, ast.ClassDef))]
    todo: list[Any] = []
    for body in (module.body, *(each.body for each in known if isinstance(each, ast.ClassDef))):
        methods = [each for each in body if isinstance(each, _DEFINITIONS)]
        for each in methods:
            if min(part.lineno for part in (each, *each.decorator_list)) == first_line:
                todo = [each, *(other for other in methods if other.name in _SET_UP)]
                known += methods
    code: list[ast.AST] = []
    names = {each.name for each in todo}
    while todo:
        definition = todo.pop()
        parts = [*definition.body, *filter(None, [getattr(definition, "args", None)])]
        code += parts
        nodes = (node for part in parts for node in ast.walk(part))
        new = {vars(node).get(key) for node in nodes for key in ("id", "attr", "arg")} - names
        names |= new
        todo += [each for each in known if each.name in new]
    return code, names


def in_source(tree: ast.AST, namespace: Mapping[str, Any]) -> Iterator[Size]:
    for node in ast.walk(tree):
        for name, literal in _named(node, namespace):
            if isinstance(name, str) and type(getattr(literal, "value", None)) is int:
                yield Size(name, literal.value, partial(setattr, literal, "value"))
        yield from _flags(node)


def _named(node: ast.AST, namespace: Mapping[str, Any]) -> Iterator[tuple[object, Any]]:
    match node:
        case ast.keyword():
            yield node.arg, node.value
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from zip(map(_name_of, targets), values, strict=False)
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            yield _name_of(target), node.value
        case ast.Dict():
            yield from zip((getattr(k, "value", None) for k in node.keys), node.values, strict=True)
        case ast.arguments():
            yield from zip((a.arg for a in node.args[::-1]), node.defaults[::-1], strict=False)
            yield from zip((a.arg for a in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.For(ast.Name(counter), ast.Call(func=ast.Name("range"), args=[count])):
            yield _COUNTERS.get(counter), count
        case ast.Call() if any(isinstance(each, ast.Constant) for each in node.args):
            yield from zip(_parameters_of(node.func, namespace), node.args, strict=False)


def _name_of(target: ast.expr) -> object:
    if isinstance(target, ast.Subscript):
        return getattr(target.slice, "value", None)
    return getattr(target, "id", None) or getattr(target, "attr", None)


def _parameters_of(callee: ast.expr, namespace: Mapping[str, Any]) -> list[str]:
    found: Any = None
    for name in ast.unparse(callee).split("."):
        found = namespace.get(name)
        namespace = vars(found) if type(found) is ModuleType else {}
    try:
        return list(inspect.signature(found).parameters)
    except (TypeError, ValueError):
        return []


def _flags(node: ast.AST) -> Iterator[Size]:
    """Of a script: "--steps=100" or "--steps 100" in a string, and "--steps", "100" in a list."""

    def put_in_text(text: Any, flag: str, value: int) -> None:
        text.value = re.sub(rf"(--{flag}[= ])\d+", rf"\g<1>{value}", text.value)

    def put_word(word: Any, value: int) -> None:
        word.value = str(value)

    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        for flag, number in _FLAG.findall(node.value):
            yield Size(flag, int(number), partial(put_in_text, node, flag))
    elif isinstance(node, (ast.List, ast.Tuple)):
        for pair in zip(node.elts, node.elts[1:], strict=False):
            words = [getattr(each, "value", None) for each in pair]
            is_text = all(isinstance(word, str) for word in words)
            if is_text and (found := _FLAG.fullmatch("{} {}".format(*words))):
                yield Size(found[1], int(found[2]), partial(put_word, pair[1]))


def in_objects(holder: Any, namespace: Mapping[str, Any], depth: int = 3) -> Iterator[Size]:
    """In a dictionary, a configuration object, or a class of the test's module."""
    kind, put = type(holder), None
    if issubclass(kind, type) and vars(holder).get("__module__") == namespace["__name__"]:
        put = partial(setattr, holder)
    elif kind is not dict and not (_CONFIG.search(kind.__name__) and kind.__dictoffset__):
        return
    table = holder if kind is dict else vars(holder)
    for name, value in list(table.items()):
        if type(value) is int and type(name) is str:
            yield Size(name, value, partial(put or table.__setitem__, name))
        elif depth > 1 and name != "__builtins__":
            yield from in_objects(value, namespace, depth - 1)
