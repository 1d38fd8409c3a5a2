"""Spares a process the collections of garbage that only walk over its libraries.

With torch and Dynamo they take about half a second as those load.
"""

from __future__ import annotations

import gc
import sys

from _fastci.runtime.import_hooks import SLOW_IMPORTS, around_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

FROZEN_BY_PYTHON = 10_000  # 3.12 starts with a few hundred
_NEVER = 1_000_003
_thresholds_put_off: list[int] = []


def start() -> None:
    for name in SLOW_IMPORTS:
        around_import(name, _without_collections)


def put_off_full_collections() -> None:
    """While pytest imports the project, nearly all that grows old stays in use."""
    young, middle, old = gc.get_threshold()
    if old:  # or else this Python collects bit by bit
        _thresholds_put_off.append(old)
        gc.set_threshold(young, middle, _NEVER)


def resume_full_collections() -> None:
    young, middle, old = gc.get_threshold()
    if old == _NEVER and _thresholds_put_off:  # unless the project has chosen its own
        gc.set_threshold(young, middle, _thresholds_put_off.pop())


def freeze_until_asked() -> None:
    """A collection in a fork would copy every page. One that is called for must, all the same."""
    collect = gc.collect

    def thaw_and_collect(generation: int = 2) -> int:
        if generation == 2:
            gc.unfreeze()
        return collect(generation)

    gc.freeze()
    gc.collect = thaw_and_collect


def spare_pytest_its_collections(config: Any) -> None:
    """They bring warnings to light, which matter only where a filter makes errors of them."""
    key = getattr(sys.modules.get("_pytest.unraisableexception"), "gc_collect_iterations_key", None)
    filters = [*config.getini("filterwarnings"), *(config.getoption("pythonwarnings", None) or ())]
    if key and not any(each.strip().startswith("e") for each in (*filters, *sys.warnoptions)):
        config.stash[key] = 0


def _without_collections(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    if not gc.isenabled():
        return execute(module)
    gc.disable()
    try:
        execute(module)
    finally:
        if gc.get_freeze_count() < FROZEN_BY_PYTHON:
            gc.freeze()  # with the next call, this makes all objects old without a look at them
            gc.unfreeze()
        gc.enable()
