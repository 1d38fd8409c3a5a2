"""The pytest plugin: runs the tests that FastCI asks for, in its order, and logs what happens.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from _fastci import forkserver
from _fastci.plugin import coverage_floor, other_plugins, ranks, secret_ids
from _fastci.plugin.collection import PYTEST_COV, STARTUP_EFFECTS, Collection
from _fastci.plugin.context import Context, launch, log, prepare_watcher
from _fastci.plugin.execution import Execution, SubprocessRank
from _fastci.plugin.fixtures import SharedFixtures
from _fastci.plugin.reduction import MARKER
from _fastci.plugin.startup_effects import StartupEffects
from _fastci.plugin.tracebacks import Tracebacks
from _fastci.runtime import child_env, gc_tuning, quick_exit
from _fastci.trace import tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, Any, None]:
    if os.environ.get("FASTCI_LAUNCHER") == "parent":
        child_env.export("FASTCI_LAUNCHER", "ancestor")
        recorder.lead()
    options = coverage_floor.take_over(early_config.known_args_namespace, args)
    early_config.stash[PYTEST_COV] = options
    if not recorder.is_child and launch()["keeps_checkpoint"]:
        early_config.stash[STARTUP_EFFECTS] = StartupEffects(early_config)
    if not recorder.is_child and os.environ["FASTCI_TRACING"] == "lines":
        forkserver.before_splitting.append(prepare_watcher)
    if "FASTCI_TUNE_GC" in os.environ:
        gc_tuning.put_off_full_collections()
    if (yield).excinfo:
        forkserver.split_ranks()  # each must end as pytest now does


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """What these options hide after an earlier failure would be taken for deleted tests."""
    for option in ("lf", "stepwise", "stepwise_skip", "stepwise_reset"):
        setattr(config.option, option, False)
    config.option.maxfail = 0  # pytest cannot know whether a failure will stand


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        recorder.lead()
    config.addinivalue_line("markers", f"{MARKER}(declare, pin): sizes that FastCI may reduce")
    context, register = Context(), config.pluginmanager.register
    register(secret_ids)
    if not context.launch["shuffles"]:
        other_plugins.keep_order(config)
    if recorder.is_child:
        register(SubprocessRank(context))
        return
    context.lead()
    forkserver.after_leading.append(context.lead)
    if context.tracing == "evidence":
        context.watch()
    register(Collection(context))
    register(fixtures := SharedFixtures(context))
    register(Execution(context, fixtures))
    register(Tracebacks())
    register(_Ending(context))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish() -> None:
    gc_tuning.resume_full_collections()


class _Ending:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._session: pytest.Session | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # or a launcher would make a failure of it
        if "FASTCI_TUNE_GC" in os.environ:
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
        if self._session and _can_show_no_more(self._session, self._context):
            quick_exit.ask_for(int(self._session.exitstatus))


def _can_show_no_more(session: pytest.Session, context: Context) -> bool:
    """By how it ends. Of a retry only the tests count, and otherwise rank 0 stands for all."""
    if session.config.pluginmanager.hasplugin("dsession") or hasattr(session.config, "workerinput"):
        return False
    if session.items and not context.request.get("shows_tracebacks", True):
        return True
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    is_alone = not (groups and getattr(groups, "is_initialized", bool)())
    has_gpus = bool(session.items) and "FASTCI_HUB" not in os.environ  # each has its own to free
    is_other = bool(ranks.launched_together()) and os.environ.get("RANK", "0") != "0"
    return is_other and is_alone and not has_gpus
