"""Makes a kernel's Python mean under the interpreter what it means to Triton's compiler."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from _fastci_devices.triton_kernels import numbers

tl: Any = import_module("triton.language")
interpreter: Any = import_module("triton.runtime.interpreter")

_ELSEWHERE = (
    "triton.language.math",
    "triton.language.extra.cuda",
    "triton.language.extra.cuda.utils",
)


def call(kernel: Any, *arguments: object, **options: object) -> object:
    """From another kernel."""
    return runnable(kernel.fn)(*arguments, **options)


@functools.cache
def runnable(function: Any) -> Any:
    _prepare()
    return _Rewriter(function).rewrite_ast()


@functools.cache
def _prepare() -> None:
    """Once for all, since no kernel is ever compiled here. The interpreter does it at each call."""
    interpreter._patch_lang(type("Seeing", (), {"__globals__": {"tl": tl, "core": tl.core}}))
    for module in map(import_module, _ELSEWHERE):
        vars(module).update({name: _bound(each) for name, each in vars(module).items()})
    tl.range = tl.core.range = _counting
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for feature in "extern_elementwise", "inline_asm":
        setattr(builder, f"create_{feature}", functools.partial(_refuse, feature))
    numbers.correct(interpreter)


def _refuse(feature: str, *_: object, **__: object) -> None:
    raise NotImplementedError(f"This needs a real GPU: a Triton kernel uses {feature}")


def _bound(value: Any) -> Any:
    """A function of the language that was imported by name still wants its builder."""
    if not callable(value) or not tl.core.is_builtin(value):
        return value
    if semantic := getattr(interpreter, "interpreter_semantic", None):
        return functools.partial(value, _semantic=semantic)
    return functools.partial(value, _builder=interpreter.interpreter_builder)


def _counting(*bounds: Any, step: Any = None, **_: object) -> Iterator[Any]:
    """The variable of a loop that is not unrolled is a tensor."""
    bounds = tuple(each for each in (*bounds[:3], step) if each is not None)
    numbers = range(*bounds)
    is_wide = any(getattr(each, "dtype", None) in (tl.int64, tl.uint64) for each in bounds)
    kind = tl.int64 if is_wide or max(abs(numbers.start), abs(numbers.stop)) >> 31 else tl.int32
    return (scalar(each, kind) for each in numbers)


def scalar(value: float, kind: Any) -> Any:
    return tl.tensor(numbers.encoded([value], kind), kind)


def _logical(name: str, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` go element by element, but stop at a constant that decides."""
    tensors, value = [], None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == (name == "logical_or"):
            return value
    return functools.reduce(lambda a, b: getattr(a, name)(b), tensors) if tensors else value


def _negated(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _extreme(plain: Callable[..., Any], name: str, *values: Any, **options: object) -> Any:
    if not any(isinstance(each, tl.tensor) for each in values):
        return plain(*values)
    return functools.reduce(functools.partial(getattr(tl, name), **options), values)


_OWN = {
    "range": _counting,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
    "_logical": _logical,
    "_negated": _negated,
}


class _Scope(dict[str, Any]):
    """A kernel's globals. The interpreter would add all of its own to the project's module."""

    def __init__(self, function: Any) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._cells, self._globals = dict(cells), function.__globals__
        super().__init__(__name__=function.__module__)

    def __missing__(self, name: str) -> Any:
        if name in self._cells:
            return _bound(self._cells[name].cell_contents)
        for names in self._globals, _OWN, vars(builtins), vars(interpreter):
            if name in names:
                return _bound(names[name])
        raise KeyError(name)


class _Transformer(interpreter.ASTTransformer):  # type: ignore[misc]
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = ast.Constant("logical_or" if isinstance(node.op, ast.Or) else "logical_and")
        nothing = ast.arguments([], [], None, [], [], None, [])
        return _called("_logical", node, name, *(ast.Lambda(nothing, v) for v in node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _called("_negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return node  # over constants


def _called(name: str, place: ast.AST, *arguments: ast.expr) -> ast.AST:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(arguments), []), place)


class _Rewriter(interpreter.FunctionRewriter):  # type: ignore[misc]
    ast_transformer = _Transformer()

    def _compile_and_exec(self, tree: ast.Module) -> Any:
        # With a decorator it begins at the function's first line, which the evidence knows it by.
        definition: Any = tree.body[0]
        first = self.fn.__code__.co_firstlineno
        place = dict.fromkeys(("lineno", "end_lineno"), first) | {"col_offset": 0}
        definition.decorator_list = [ast.Name("_", ast.Load(), end_col_offset=0, **place)]
        module = compile(tree, self.filename, "exec", dont_inherit=True)
        code = next(c for c in module.co_consts if getattr(c, "co_name", "") == self.fn.__name__)
        function = type(self.fn)(code, _Scope(self.fn), self.fn.__name__, self.fn.__defaults__)
        function.__kwdefaults__ = self.fn.__kwdefaults__
        return function
