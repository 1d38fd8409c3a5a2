"""Logs pytest's end, and cuts it short where no verdict can depend on it."""

from __future__ import annotations

import os
import sys

import pytest

from _fastci.plugin import ranks
from _fastci.plugin.context import Context, log
from _fastci.runtime import gc_tuning, quick_exit
from _fastci.runtime.finalizers import has_finalizers, has_process_group
from _fastci.trace import tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder


class Ending:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._session: pytest.Session | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # or a launcher would make a failure of it
        if "FASTCI_HASTEN" in os.environ:
            gc_tuning.spare_pytest_its_collections(session.config)
            self._session = session
        recorder.work_for(SESSION)
        if self._context.watcher:
            self._context.watcher.note_what_is_hidden()
        uses_xdist = hasattr(session.config, "workerinput")
        log("Ended", has_torch="torch" in sys.modules, uses_xdist=uses_xdist)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        recorder.work_for(SESSION)  # the project's last hooks can fail a run too
        tracing.stop()
        self._context.watcher = None  # or it would keep the project's objects from their end
        if self._session and _can_show_no_more(self._session, self._context):
            quick_exit.ask_for(int(self._session.exitstatus))


def _can_show_no_more(session: pytest.Session, context: Context) -> bool:
    """By how it ends. A retry or a failed run has its verdict, and rank 0 stands for the others."""
    if session.config.pluginmanager.hasplugin("dsession") or hasattr(session.config, "workerinput"):
        return False
    if session.items and not context.request.get("shows_tracebacks", True):
        return True
    if has_process_group():  # a finalizer may wait for the others
        return False
    if context.sparing.has_failed or (session.testsfailed and not session.items):
        return True
    has_gpu = bool(session.items) and "FASTCI_HUB" not in os.environ  # of its own, to let go of
    is_other = bool(ranks.launched_together()) and os.environ.get("RANK", "0") != "0"
    return is_other and not has_gpu and not has_finalizers(recorder.paths)
