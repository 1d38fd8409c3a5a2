"""Finds the flags that `fastci record` was given, which a hook has no way to be told."""

import os
import shlex
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from fastci_action.evidence.model import Suite
from fastci_action.evidence.store import Store, UnusableStore
from fastci_action.project.settings import Settings
from fastci_action.support.redaction import MASK, masked_arguments


def recorded_suite(settings: Settings, store: Path) -> Suite | None:
    """The one with the given arguments. If none are given, the last that can be repeated."""
    with closing(Store(store)) as opened, suppress(UnusableStore):
        suites = opened.recorded_suites()
        given = settings.pytest_args, masked_arguments(settings.pytest_args)
        fitting = [each for each in suites if each.pytest_args in given]
        if not fitting and not settings.pytest_args:
            fitting = [each for each in suites if MASK not in " ".join(each.pytest_args)]
        return fitting[-1] if fitting else None
    return None


def as_recorded(settings: Settings, suite: Suite) -> Settings:
    """The store has `${NAME}` in place of a variable's secret."""
    arguments = (os.path.expandvars(each) if "${" in each else each for each in suite.pytest_args)
    launcher = settings.launcher or shlex.join(suite.launcher)
    simulating = "sim" if settings.cluster == "sim" else "auto"
    return replace(
        settings,
        pytest_args=settings.pytest_args or tuple(arguments),
        launcher=launcher if suite.launcher else "",
        cluster=simulating if suite.simulated_gpus else "off",
        gpus=suite.simulated_gpus or settings.gpus,
    )
