"""The pytest plugin: runs the tests that FastCI asks for, in its order, and logs what happens.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from _fastci import forkserver
from _fastci.plugin import coverage_floor, other_plugins, secret_ids
from _fastci.plugin.collection import PYTEST_COV, STARTUP_EFFECTS, Collection
from _fastci.plugin.context import Context, launch, prepare_watcher
from _fastci.plugin.ending import Ending
from _fastci.plugin.execution import Execution, SubprocessRank
from _fastci.plugin.fixtures import SharedFixtures
from _fastci.plugin.reduction import MARKER
from _fastci.plugin.startup_effects import StartupEffects
from _fastci.plugin.tracebacks import Tracebacks
from _fastci.runtime import child_env, gc_tuning
from _fastci.runtime.expectations import await_leave
from _fastci.runtime.finalizers import has_finalizers
from _fastci.trace import tracing
from _fastci.trace.recorder import current as recorder


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, Any, None]:
    await_leave()
    if os.environ.get("FASTCI_LAUNCHER") == "parent":
        child_env.export("FASTCI_LAUNCHER", "ancestor")
        recorder.lead()
    options = coverage_floor.take_over(early_config.known_args_namespace, args)
    early_config.stash[PYTEST_COV] = options
    if not recorder.is_child and launch()["keeps_checkpoint"]:
        early_config.stash[STARTUP_EFFECTS] = StartupEffects(early_config)
    if not recorder.is_child and os.environ["FASTCI_TRACING"] == "lines":
        forkserver.before_splitting.append(prepare_watcher)
    if "FASTCI_HASTEN" in os.environ:
        gc_tuning.put_off_full_collections()
        gc_tuning.thaw_on_request()
        if not recorder.is_child and os.environ["FASTCI_TRACING"] != "evidence":
            gc_tuning.may_freeze = _has_no_finalizers  # a recording looks at every object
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
    register(Ending(context))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish() -> None:
    gc_tuning.resume_full_collections()
    gc_tuning.may_freeze = bool


def _has_no_finalizers() -> bool:
    with tracing.paused():
        return not has_finalizers(recorder.paths)
