"""Acts when a module is imported, without importing the module."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every child
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], None]
    Wrapper = Callable[[Action, ModuleType], None]

# Importing these is most of the life of a rank, and seldom runs the project's code.
SLOW_IMPORTS = (
    *("matplotlib", "networkx", "numpy", "pandas", "pytest", "scipy.signal", "scipy.stats"),
    *("sklearn", "sympy", "torch", "torch._dynamo", "torch._dynamo.backends.debugging"),
    *("torch._functorch.aot_autograd", "torch._inductor.compile_fx", "torch._inductor.lowering"),
    *("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.tensor"),
    *("torchvision", "transformers.modeling_utils", "triton"),
)
_wrappers: dict[str, list[Wrapper]] = {}


def after_import(name: str, action: Action) -> None:
    def then_act(execute: Action, module: ModuleType) -> None:
        execute(module)
        action(module)

    if name in sys.modules:
        action(sys.modules[name])
    else:
        around_import(name, then_act)


def around_import(name: str, wrapper: Wrapper) -> None:
    """`wrapper` is given the function that executes the module, and must call it."""
    _wrappers.setdefault(name, []).append(wrapper)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _wrappers:
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        specs = (other.find_spec(name, path, target) for other in later)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, _wrappers[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in until the module runs. The real loader may be shared, so it is left as it is."""

    def __init__(self, loader: Any, wrappers: list[Wrapper]) -> None:
        self._loader, self._wrappers = loader, wrappers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        wrappers = list(self._wrappers)

        def execute(module: ModuleType) -> None:
            wrappers.pop()(execute, module) if wrappers else self._loader.exec_module(module)

        execute(module)
        _wrappers.pop(module.__spec__.name, None)
