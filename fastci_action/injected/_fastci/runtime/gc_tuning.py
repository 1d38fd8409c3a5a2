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
unfrozen_objects, is_frozen, can_thaw = gc.get_objects, False, False
may_freeze: Callable[[], bool] = bool  # all that there is, once a large library has loaded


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


def thaw_on_request() -> None:
    """Before the project can take these functions. What asks the collector must see all objects."""
    from functools import wraps

    global can_thaw

    def thawing(ask: Any) -> Any:
        @wraps(ask)
        def thaw_and_ask(*arguments: object, **options: object) -> object:
            if not {0, 1}.intersection(n for n in arguments if type(n) is int):  # a generation
                thaw()
            answer = ask(*arguments, **options)
            return [e for e in answer if e is not arguments] if type(answer) is list else answer

        return thaw_and_ask

    for name in ("collect", "get_objects", "get_referrers"):
        setattr(gc, name, thawing(getattr(gc, name)))
    can_thaw = True


def freeze() -> None:
    """A collection after a fork would copy every page, and those at exit take half a second."""
    global is_frozen
    gc.freeze()
    is_frozen = True


def thaw() -> None:
    global is_frozen
    if is_frozen:
        gc.unfreeze()
        is_frozen = False


def spare_pytest_its_collections(config: Any) -> None:
    """They bring warnings to light, which matter only where a filter makes errors of them."""
    key = getattr(sys.modules.get("_pytest.unraisableexception"), "gc_collect_iterations_key", None)
    filters = [*config.getini("filterwarnings"), *(config.getoption("pythonwarnings", None) or ())]
    if key and not any(each.strip().startswith("e") for each in (*filters, *sys.warnoptions)):
        config.stash[key] = 0


def _without_collections(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    if not gc.isenabled():
        return execute(module)
    stays_frozen = may_freeze()  # asked now, while there are few objects to look at
    gc.disable()
    try:
        execute(module)
    finally:
        if stays_frozen:
            freeze()
        elif not is_frozen and gc.get_freeze_count() < FROZEN_BY_PYTHON:
            gc.freeze()  # with the next call, this makes all objects old without a look at them
            gc.unfreeze()
        gc.enable()
