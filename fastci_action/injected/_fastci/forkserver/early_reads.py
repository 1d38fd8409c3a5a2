"""The variables that modules read as they were preloaded, and how to make them read again."""

from __future__ import annotations

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec
from typing import Any, NamedTuple

_DEFAULTS = "default", "env_value_default", "env_value_force"  # of a setting in torch's configs


class Read(NamedTuple):
    variable: str
    module: str
    line: int  # at the module's top level


@contextmanager
def recording() -> Iterator[set[Read]]:
    """Those asked for by name. A copy of them all is only on its way to a child process."""
    variables: Any = type(os.environ)
    look_up, iterate = variables.__getitem__, variables.__iter__
    reads: set[Read] = set()
    listed: dict[int, str] = {}

    def noting(self: object, name: str) -> object:
        if id(name) not in listed:
            frame = sys._getframe(1)
            while frame.f_code.co_name != "<module>" and frame.f_back:
                frame = frame.f_back
            reads.add(Read(name, frame.f_globals.get("__name__", ""), frame.f_lineno))
        return look_up(self, name)

    variables.__getitem__ = noting
    variables.__iter__ = lambda self: (listed.setdefault(id(name), name) for name in iterate(self))
    try:
        yield reads
    finally:
        variables.__getitem__, variables.__iter__ = look_up, iterate


def repeat(reads: set[Read]) -> None:
    """Compute again what the modules kept of them. Importing anew would register all twice."""
    lines = defaultdict(set)
    for read in reads:
        lines[read.module].add(read.line)
    for name in sorted(lines.keys() & sys.modules.keys()):
        module = sys.modules[name]
        if any(kind.__name__ == "ConfigModule" for kind in type(module).__mro__):
            _reload_defaults(module)
        else:
            _repeat_assignments(module, lines[name])


def _reload_defaults(config: Any) -> None:
    """Other modules hold `config`, so it stays and takes the values of a copy."""
    copy = sys.modules[config.__name__] = module_from_spec(config.__spec__)
    try:
        config.__spec__.loader.exec_module(copy)
    finally:
        sys.modules[config.__name__] = config
    for name, setting in copy._config.items():
        if not isinstance(setting.default, set | dict):  # other modules have added to those
            for each in _DEFAULTS:
                setattr(config._config[name], each, getattr(setting, each))


def _repeat_assignments(module: Any, lines: set[int]) -> None:
    tree = ast.parse(module.__spec__.loader.get_source(module.__name__) or "")
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
    ]
    exec(compile(tree, module.__file__, "exec"), vars(module))
