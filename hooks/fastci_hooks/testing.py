"""From a hook's arguments to a run. It never starts the whole suite for want of evidence."""

import os
import shlex
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from fastci_action.change import analyse_change
from fastci_action.evidence.model import Suite
from fastci_action.evidence.store import Store, UnusableStore
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings, load_settings
from fastci_action.select import select
from fastci_action.source.roles import is_documentation, is_test_code
from fastci_hooks import checkout, environments

_MOST_NAMED = 3


def run_hook(arguments: Namespace, is_push: bool) -> int:
    checkout.enter(arguments.directory)
    settings = load_settings(Path.cwd(), arguments)
    if not (recorded := _as_recorded(settings)):
        return _declined("there is no evidence yet", _recording_advice(settings))
    settings, suite = recorded
    environments.leave_own_environment()
    if not settings.python:
        environments.activate_project_environment(suite.python)
    with Project(settings) as project:
        checkout.forget_git(project.environment)
        if project.suite != suite and project.suite not in project.store.recorded_suites():
            why = f"the evidence is for another suite than that of {project.interpreter.path}"
            return _declined(why, _recording_advice(settings))
        return _test_change(project, is_push)


def _test_change(project: Project, is_push: bool) -> int:
    if not (head := project.repository.head):
        return _declined("this is the first commit")
    pushed = os.environ.get("PRE_COMMIT_TO_REF")
    if pushed and checkout.commit_of(pushed) != head:
        return _declined(f"{pushed} is not the commit that is checked out")
    # A push has no base if it includes the root commit. The evidence then says what is new.
    base = checkout.merge_base(os.environ.get("PRE_COMMIT_FROM_REF", "" if is_push else head))
    untracked = _hide_untracked(project)
    if base and _affects_none(project, checkout.changed_files(base)):
        return _declined("the change affects none")

    from fastci_action.commands.run import run_and_show

    edited = checkout.changed_files(head) if is_push else checkout.changed_files()
    if strays := sorted({*edited, *(path for path in untracked if not is_test_code(path))}):
        names = ", ".join(strays[:_MOST_NAMED]) + ", ..." * (len(strays) > _MOST_NAMED)
        project.notes.append(f"Tests see these as they are on disk, not as committed: {names}.")
    return run_and_show(project, base or head)


def _as_recorded(settings: Settings) -> tuple[Settings, Suite] | None:
    """With the flags that `fastci record` was given, which a hook has no way to be told."""
    folder = Path(settings.store)
    if not folder.exists():
        folder = checkout.in_main_worktree(folder)
    with closing(Store(folder)) as store, suppress(UnusableStore):
        suites = store.recorded_suites()
        fitting = [each for each in suites if each.pytest_args == settings.pytest_args]
        for suite in (fitting or (() if settings.pytest_args else suites))[-1:]:
            simulating = "sim" if settings.cluster == "sim" else "auto"
            flags = replace(
                settings,
                store=str(folder),
                pytest_args=suite.pytest_args,
                launcher=(settings.launcher or shlex.join(suite.launcher))
                if suite.launcher
                else "",
                cluster=simulating if suite.simulated_gpus else "off",
                gpus=suite.simulated_gpus or settings.gpus,
            )
            return flags, suite
    return None


def _hide_untracked(project: Project) -> list[str]:
    """They select no test, and the tests in them do not run. Returns the Python files."""
    tracked = set(checkout.tracked_files())
    untracked = [path for path in project.files if path.rstrip("/") not in tracked]
    for path in untracked:
        del project.files[path]
    python = [path for path in untracked if path.endswith(".py")]
    if ignored := [f"--ignore={project.root / path}" for path in python if is_test_code(path)]:
        own = project.environment.get("PYTEST_ADDOPTS", "")
        project.environment["PYTEST_ADDOPTS"] = f"{own} {shlex.join(ignored)}"
    return python


def _affects_none(project: Project, changed: list[str]) -> bool:
    """Quicker than a run, which would also count coverage."""
    evidence = project.store.evidence()
    if not evidence or evidence.snapshot.is_partial:
        return False
    if not all(map(is_documentation, changed)):
        impact = analyse_change(project).impact
        cases = [recording.case for recording in evidence.tests.values()]
        return not impact.needs_collection and not select(cases, impact, evidence)
    # Documentation alone is no reason to test earlier commits again.
    on_disk = project.files
    project.files = {p: digest for p, digest in evidence.snapshot.files.items() if p not in changed}
    project.files.update((path, on_disk[path]) for path in changed if path in on_disk)
    impact = analyse_change(project).impact
    project.files = on_disk
    return not impact.needs_collection and not impact.reasons


def _recording_advice(settings: Settings) -> str:
    passed_on = ["--", *settings.pytest_args] if settings.pytest_args else []
    return f"Run, in the project's environment: {shlex.join(['fastci', 'record', *passed_on])}"


def _declined(why: str, *advice: str) -> int:
    print(f"FastCI ran no test: {why}.", *advice, sep="\n")
    return 0
