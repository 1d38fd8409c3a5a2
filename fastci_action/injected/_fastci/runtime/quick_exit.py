"""Ends a process without taking its objects apart, where no verdict can depend on that.

With torch that is half of what a forked rank costs. Threads are joined, and `atexit` runs.
"""

from __future__ import annotations

import atexit
import os
import sys

from _fastci.runtime import gc_tuning
from _fastci.runtime.import_hooks import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_status: int | None = None


def install() -> None:
    """Before anything else registers with `atexit`, so that all of that runs first."""
    atexit.register(_exit)
    after_import("torch", _spare_operators)


def ask_for(status: int) -> None:
    global _status
    _status = status


def _spare_operators(_torch: object) -> None:
    atexit.register(_keep_operators)  # later than torch's, so that it runs first


def _keep_operators() -> None:
    """torch would unregister thousands, one by one, as the process ends."""
    finalizers = getattr(getattr(sys.modules.get("weakref"), "finalize", None), "_registry", {})
    for finalizer, details in list(finalizers.items()):
        if getattr(details.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def end_torchrun_so(run: Any) -> None:
    """Its program is `sys.exit(main())`, and runs nothing of the project's."""
    main = run.main

    def main_then_exit() -> None:
        try:
            main()
        except Exception:
            ask_for(1)
            raise
        ask_for(0)

    run.main = main_then_exit


def _exit() -> None:
    if _status is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_status)
    if "torch" in sys.modules or gc_tuning.is_frozen:
        from _fastci.runtime.finalizers import prepare_for_exit
        from _fastci.trace import recorder, tracing

        with tracing.paused():
            prepare_for_exit(recorder.current.paths, recorder.current.is_child)
