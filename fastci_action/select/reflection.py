"""Where a library is handed a function or class, whose docstring or annotations it may read."""

import sys
from collections.abc import Iterable

from fastci_action.select.modules import Dotted, Modules
from fastci_action.source.outline import Place, Statement

# What these read of a definition, they read through `inspect` or `typing`, which is recorded.
_UNSEEN_BY = {"_pytest", "attr", "attrs", "numpy", "pytest", "torch", "triton", "typing_extensions"}
_UNSEEN_BY |= sys.stdlib_module_names - {"cmd", "pydoc", "xmlrpc"}
_MOST_STEPS = 4  # through the project's own helpers, objects and base classes


def is_defined_for_library(modules: Modules, path: str, place: Place) -> bool:
    """By a decorator or a base class, its own or of what it is in."""
    definitions = (s for s in (*place.parents, place.statement) if s.kind in ("def", "class"))
    return any(_reaches_library(modules, path, _applied_to(each)) for each in definitions)


def passes_to_library(modules: Modules, path: str, place: Place, name: str) -> bool:
    """Whether a reader of `name` does more than call it, where a library is called."""
    statement = place.statement
    if statement.kind == "import":
        around: Iterable[Statement] = place.function.walk() if place.function else ()
    elif any(name in call.split(".") for call in statement.calls):
        return False
    else:
        around = place.function.walk() if place.function else [statement]
    return any(_calls_library(modules, path, each, _MOST_STEPS) for each in around)


def _applied_to(definition: Statement) -> tuple[str, ...]:
    return definition.reads if definition.kind == "class" else definition.decorators


def _calls_library(modules: Modules, path: str, statement: Statement, steps: int) -> bool:
    if statement.kind == "import":  # in a function, where what it binds is local
        return not modules.loaded_by(path, statement.loads) and _may_reflect(statement.loads)
    return _reaches_library(modules, path, statement.calls, steps)


def _reaches_library(
    modules: Modules, path: str, names: Iterable[str], steps: int = _MOST_STEPS
) -> bool:
    for name in names if steps else ():
        chain: Dotted = tuple(name.split("."))
        found = modules.definitions(path, chain)
        bindings = () if found else modules.outlines[path].bindings.get(chain[0], ())
        if any(_calls_library(modules, path, each.statement, steps) for each in bindings):
            return True
        for file, place, _ in found:
            definition = place.statement
            if definition.kind == "class":
                if _reaches_library(modules, file, definition.reads, steps - 1):
                    return True
            elif any(_calls_library(modules, file, s, steps - 1) for s in definition.walk()):
                return True
    return False


def _may_reflect(module: str) -> bool:
    return module.partition(".")[0] not in {"", *_UNSEEN_BY}
