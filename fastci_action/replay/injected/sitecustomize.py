"""Makes the project's interpreter import a replay's work tree in place of the user's.

An installed project points at the user's tree, by a path, an import hook or links, or is a copy.
"""

from __future__ import annotations

import json
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

TYPE_CHECKING = False  # importing `typing` would slow the start of every child
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_USERS, _OURS = os.environ["FASTCI_USERS_TREE"] + "/", os.environ["FASTCI_ROOT"] + "/"
_COPIES: dict[str, str] = json.loads(os.environ["FASTCI_COPIES"])
_PREFIXES = (os.path.realpath(prefix) + "/" for prefix in (sys.prefix, sys.base_prefix))
_LIBRARIES = tuple(each for each in _PREFIXES if each.startswith(_USERS) and each != _USERS)
_OWN = [os.path.realpath(each) for each in os.environ["FASTCI_PATH"].split(os.pathsep)]
_real_folder = cache(os.path.realpath)


def _moved(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    real = os.path.realpath(path) if os.path.islink(path) else f"{_real_folder(folder)}/{name}"
    if (real + "/").startswith(_USERS) and not real.startswith((*_LIBRARIES, *_OWN, _OURS)):
        return os.path.normpath(_OURS + real[len(_USERS) :])
    for copy, original in _COPIES.items():
        if (real + "/").startswith(copy + "/"):
            ours = _OURS + original + real[len(copy) :]
            return ours if os.path.exists(ours) else path  # the build may have made it
    return path


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        folders = path and list(dict.fromkeys([*map(_moved, path), *path]))
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        specs = (each.find_spec(name, folders, target) for each in later if _can_find(each))
        spec = next(filter(None, specs), None)
        if not (spec and spec.has_location and spec.origin):
            return spec
        if (file := _moved(spec.origin)) == spec.origin:
            return spec
        if not os.path.exists(file):
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        ours = spec_from_file_location(name, file)
        if ours and ours.submodule_search_locations:  # for what was built beside the source
            ours.submodule_search_locations += spec.submodule_search_locations or ()
        return ours


def _can_find(finder: object) -> bool:
    return hasattr(finder, "find_spec")


def _run_hidden_sitecustomize() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = map(_moved, sys.path)
sys.meta_path.insert(0, _Finder)
_run_hidden_sitecustomize()
