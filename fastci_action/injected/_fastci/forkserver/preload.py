"""Libraries that a fork server has imported, and that a rank sees only once it imports them."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from _fastci import forkserver
from _fastci.forkserver import early_reads
from _fastci.forkserver.early_reads import Read

_READ_AFRESH = {"CUDA_VISIBLE_DEVICES"}
# Much of torch shares modules with these two, without importing them.
_COMPILER = {"torch._dynamo", "torch._inductor"}


@dataclass
class _Import:
    """What one import statement did."""

    name: str
    modules: set[str]
    reads: set[Read]
    exported: dict[str, str]
    replaced: dict[str, tuple[object, object]]  # attributes of torch, before and after

    @classmethod
    def run(cls, name: str) -> _Import:
        modules, variables = set(sys.modules), dict(os.environ)
        before = dict(vars(sys.modules["torch"])) if "torch" in sys.modules else {}
        with early_reads.recording() as reads:
            import_module(name)
        after = vars(sys.modules["torch"])
        return cls(
            name,
            sys.modules.keys() - modules,
            {read for read in reads if read.variable not in _READ_AFRESH},
            dict(os.environ.items() - variables.items()),
            {
                key: (old, after[key])
                for key, old in before.items()
                if after.get(key, old) is not old
            },
        )


class Preloaded:
    def __init__(self, names: list[str]) -> None:
        """`names` start with torch, and each imports those before it."""
        self.before_torch: Callable[[], None] = lambda: None
        before, given = set(sys.modules), dict(os.environ)
        self._imports = [_Import.run(name) for name in names]
        reads = {read for each in self._imports for read in each.reads}
        if "FASTCI_LOGS" in os.environ:  # a rank will import the test's module
            reads |= _Import.run("pytest").reads
        self._variables = {read.variable: given.get(read.variable) for read in reads}
        self._seen = {read: given.get(read.variable) for read in reads}
        self._torch: Any = sys.modules["torch"]
        self.packages = {_package(name) for name in sys.modules.keys() - before}
        libraries = self.packages - sys.stdlib_module_names - set(map(_package, before))
        libraries = {name for name in libraries if getattr(sys.modules.get(name), "__spec__", None)}
        hidden = [name for name in sys.modules if _package(name) in libraries - {"__mp_main__"}]
        self._hidden = {name: sys.modules.pop(name) for name in hidden}
        for name in _COMPILER - self._imports[0].modules:  # torch imports them when asked for
            vars(self._torch).pop(name.removeprefix("torch."), None)
        for each in reversed(self._imports):
            vars(self._torch).update({key: old for key, (old, _) in each.replaced.items()})
        sys.meta_path.insert(0, self)

    def fits(self, environment: Mapping[str, str]) -> bool:
        return all(environment.get(name) == value for name, value in self._variables.items())

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec: Any = copy.copy(
            getattr(self._hidden[name], "__spec__", None) or ModuleSpec(name, None)
        )
        spec.name, spec.loader = name, _Loader(spec.loader, self._load)
        return spec  # type: ignore[no-any-return]

    def _load(self, name: str) -> None:
        if _package(name) != "torch":
            self._show({each for each in self._hidden if _package(each) == _package(name)}, {})
            return
        if name == "torch":
            self.before_torch()
        last = next((at for at, each in enumerate(self._imports) if name in each.modules), 0)
        for at, each in enumerate(self._imports[: last + 1]):
            self._finish(
                each, held_back=set() if at < last or name == each.name else _COMPILER - {name}
            )
        self._show({name}, {})
        if name == "torch":
            self._torch.default_generator.seed()
            for hook in forkserver.after_torch_import:
                hook()

    def _finish(self, done: _Import, held_back: set[str]) -> None:
        if done.modules.isdisjoint(self._hidden):
            return
        self._show(done.modules - held_back, done.exported)
        if not held_back:
            for key, (old, new) in done.replaced.items():
                if vars(self._torch).get(key) is old:
                    setattr(self._torch, key, new)

    def _show(self, names: set[str], exported: dict[str, str]) -> None:
        shown = {name: self._hidden.pop(name) for name in names & self._hidden.keys()}
        sys.modules.update(shown)
        for name in _COMPILER & shown.keys():
            setattr(self._torch, name.removeprefix("torch."), shown[name])
        if "numpy.random" in shown:
            shown["numpy.random"].seed()
        reads = {read for read in self._seen if read.module in names}
        stale = {read for read in reads if os.environ.get(read.variable) != self._seen[read]}
        for variable, value in exported.items():
            os.environ.setdefault(variable, value)
        self._seen.update({read: os.environ.get(read.variable) for read in reads})
        early_reads.repeat(stale)


class _Loader:
    def __init__(self, loader: object, load: Callable[[str], None]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        self._load(stand_in.__name__)


def _package(module: str) -> str:
    return module.partition(".")[0]
