"""Libraries that are imported ahead of time. Each module comes into sight when it would load."""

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
from _fastci.forkserver.import_graph import ImportGraph

_READ_AFRESH = {"CUDA_VISIBLE_DEVICES"}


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
        """`names` start with torch. If that is imported already, it stays in sight."""
        self.before_torch: Callable[[], None] = lambda: None
        before, given = set(sys.modules), dict(os.environ)
        self._graph = graph = ImportGraph()
        with graph.recording():
            self._imports = [_Import.run(name) for name in names]
        self._reads = {read for each in self._imports for read in each.reads}
        self._variables = {read.variable: given.get(read.variable) for read in self._reads}
        self._torch: Any = sys.modules["torch"]
        loaded = sys.modules.keys() - before
        self.packages = set(map(_package, loaded))
        others = {*sys.stdlib_module_names, "_fastci", "_fastci_devices", "__mp_main__"}
        libraries = {
            n for n in self.packages - others if getattr(sys.modules.get(n), "__spec__", 0)
        }
        hidden = {name for name in loaded if _package(name) in libraries}
        for name in hidden - graph.sought:
            graph.imported_by[name.rpartition(".")[0]].add(name)
        self._detached = dict(filter(None, map(self._detach, hidden & graph.sought)))
        self._hidden = {name: sys.modules.pop(name) for name in hidden}
        for each in reversed(self._imports):
            graph.imported_by[each.name] |= each.modules
            vars(self._torch).update({key: old for key, (old, _) in each.replaced.items()})
            for variable in each.exported.keys() - given.keys():
                os.environ.pop(variable, None)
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

    def _detach(self, name: str) -> tuple[str, dict[str, Any]] | None:
        """Or code that reaches it through its package, and never imports it, would work."""
        package, _, attribute = name.rpartition(".")
        names = getattr(sys.modules.get(package), "__dict__", {})
        is_own = name in self._graph.imported_by[package]
        if is_own or names.get(attribute, self) is not sys.modules[name]:
            return None
        del names[attribute]
        return name, names

    def _load(self, name: str) -> None:
        names = self._graph.loaded_with(name) & self._hidden.keys()
        if "torch" in names:
            self.before_torch()
        sys.modules.update({each: self._hidden.pop(each) for each in names})
        for each in names & self._detached.keys():
            self._detached.pop(each)[each.rpartition(".")[2]] = sys.modules[each]
        if "numpy.random" in names:
            sys.modules["numpy.random"].seed()
        reads = (read for read in self._reads if read.module in names)
        stale = {r for r in reads if os.environ.get(r.variable) != self._variables[r.variable]}
        for done in (each for each in self._imports if each.name in names):
            for variable, value in done.exported.items():
                os.environ.setdefault(variable, value)
            for key, (old, new) in done.replaced.items():
                if vars(self._torch).get(key) is old:
                    setattr(self._torch, key, new)
        early_reads.repeat(stale)
        if "torch" in names:
            self._torch.default_generator.seed()
            for hook in forkserver.after_torch_import:
                hook()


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
