"""Spares the forks that tests make the import of Dynamo, which any optimiser sets off in each."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from _fastci.plugin.context import Context
from _fastci.runtime.import_hooks import after_import
from _fastci.runtime.real_os import content, real
from _fastci.trace import tracing
from _fastci.trace.recorder import current as recorder

_DYNAMO = "torch._dynamo"
_IMPORTS_AWAITED = 2  # so that one in vain adds at most half


class OwnForks:
    def __init__(self, context: Context) -> None:
        self._context, self._tally = context, ""

    def before_test(self) -> None:
        """No test's mocks are in place now, and what the import does is booked to no test."""
        if not self._tally:
            self._tally = f"{self._context.logs}/{recorder.session}.dynamo"
            after_import(_DYNAMO, self._count)
        elif self._is_worth_it():
            from _fastci.forkserver.preload import Preloaded

            self._tally = os.devnull  # which stays empty
            with tracing.paused(), suppress(Exception):  # a fork will then meet the same error
                Preloaded(["torch", _DYNAMO])
            if self._context.watcher:
                self._context.watcher.has_changed_state()

    def _is_worth_it(self) -> bool:
        is_missing = "torch" in sys.modules and _DYNAMO not in sys.modules
        return is_missing and len(content(self._tally) or b"") >= _IMPORTS_AWAITED

    def _count(self, _dynamo: object) -> None:
        with suppress(OSError):  # the fork has outlived the run
            descriptor = real.open(self._tally, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            real.write(descriptor, b".")
            real.close(descriptor)
