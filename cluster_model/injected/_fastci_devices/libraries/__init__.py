"""Stand-ins for libraries that ship as CUDA binaries, and when an import gets one.

`site` holds them under the libraries' own names. The modules beside it are what they share.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from _fastci_devices import settings

VERSIONS = {"apex": "0.1", "flash-attn": "2.8.3", "transformer-engine": "2.7.0"}
SITE = os.path.join(os.path.dirname(__file__), "site")
_BINARIES = {
    "apex": ["amp_C"],
    "flash-attn": ["flash_attn_2_cuda"],
    "transformer-engine": ["transformer_engine"],
}


def find_spec(module: str, library: str) -> ModuleSpec | None:
    """A package of that name with no kernels is left alone: it works, or is something else."""
    if PathFinder.find_spec(module):
        is_offered = _has_kernels(library) and bool(_asked())
    elif library in _asked():
        is_offered = True
    else:
        from _fastci_devices.libraries.guards import is_import_optional

        is_offered = "*" in _asked() and not is_import_optional()
    return PathFinder.find_spec(module, [SITE]) if is_offered else None


def distributions(name: str | None) -> list[object]:
    """transformers and Megatron-LM ask for a version, and for the package that has a module."""
    wanted = name and name.lower().replace("_", "-")
    offered = (each for each in VERSIONS if wanted in (None, each))
    libraries = [
        each
        for each in offered
        if (each in _asked() or _is_loaded(each)) and not PathFinder.find_spec(_module_of(each))
    ]
    if not libraries:
        return []
    from importlib.metadata import Distribution
    from pathlib import Path

    class StandIn(Distribution):
        def __init__(self, library: str) -> None:
            description = f"Metadata-Version: 2.1\nName: {library}\nVersion: {VERSIONS[library]}\n"
            self._texts = {"METADATA": description, "top_level.txt": _module_of(library)}

        def read_text(self, filename: str) -> str | None:
            return self._texts.get(filename)

        def locate_file(self, path: str | os.PathLike[str]) -> Path:
            return Path(SITE, path)

    return [StandIn(each) for each in libraries]


def _asked() -> list[str]:
    return [*filter(None, settings.variables.get("FASTCI_STAND_INS", "").split(","))]


def _module_of(library: str) -> str:
    return library.replace("-", "_")


def _is_loaded(library: str) -> bool:
    return str(getattr(sys.modules.get(_module_of(library)), "__file__", "")).startswith(SITE)


def _has_kernels(library: str) -> bool:
    for spec in filter(None, map(PathFinder.find_spec, _BINARIES[library])):
        folders = (os.walk(each) for each in spec.submodule_search_locations or ())
        files = (file for walk in folders for _, _, names in walk for file in names)
        if any(each.endswith(".so") for each in (spec.origin or "", *files)):
            return True
    return False
