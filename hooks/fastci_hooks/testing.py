"""From a hook's arguments to a run. It never starts the whole suite for want of evidence."""

import os
import shlex
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fastci_action.change.revision import revision_between
from fastci_action.evidence.sealing import as_stored
from fastci_action.project.context import Project
from fastci_action.project.interpreter import find_python
from fastci_action.project.repository import Repository
from fastci_action.project.settings import Settings, load_settings
from fastci_action.select import Graph, impact_of
from fastci_action.source.roles import is_documentation, is_test_code
from fastci_hooks import environments, suites, trees

if TYPE_CHECKING:
    from fastci_action.report.model import Report

_MOST_NAMED = 3
# Besides those that locate the repository, git sets these for its hooks.
_OF_THE_COMMIT = ("GIT_AUTHOR_", "GIT_EDITOR", "GIT_EXEC_PATH", "GIT_REFLOG_ACTION")


def run_hook(arguments: Namespace, is_push: bool) -> int:
    trees.enter(arguments.directory)
    settings = load_settings(Path.cwd(), arguments)
    with closing(Repository(Path.cwd())) as repository:
        store = Path(settings.store)
        store = store.resolve() if store.exists() else trees.in_main_tree(repository, store)
        if not (suite := suites.recorded_suite(settings, store)):
            return _skip("there is no evidence yet", _recording_advice(settings))
        if not repository.head:
            return _skip("this is the first commit")
        environments.leave_own_environment()
        if not settings.python:
            environments.activate_project_environment(suite.python)
        for name in [name for name in os.environ if name.startswith(_OF_THE_COMMIT)]:
            del os.environ[name]
        settings = replace(suites.as_recorded(settings, suite), store=str(store))
        return _test_what_is_sent(repository, settings, is_push)


def _test_what_is_sent(repository: Repository, settings: Settings, is_push: bool) -> int:
    """In the user's work tree, unless what else is there could decide the verdict."""
    head, store = repository.head, Path(settings.store)
    sent = repository.commit(os.environ.get("PRE_COMMIT_TO_REF", head)) or head
    # A push has no base if it includes the root commit. The evidence then says what is new.
    base = repository.merge_base(
        os.environ.get("PRE_COMMIT_FROM_REF", "" if is_push else head), sent
    )
    untracked, changed = repository.untracked(store), repository.differing(base or head)
    edited = repository.differing(*[head] * is_push)
    edited = [path for path in edited if not is_documentation(path)]
    forgotten = trees.maybe_forgotten(repository.root, untracked, changed)
    if sent == head and not forgotten and not (is_push and edited):
        return _test(settings, base, untracked, edited)
    if not is_push and edited:  # as with --all-files, which asks for the files on disk
        return _test(settings, base, untracked, [*edited, *forgotten])

    if strays := [*forgotten, *edited] * (sent == head):
        print(
            f"FastCI tests a copy without what is not committed of {_listed(strays)}.", flush=True
        )
    is_staged = not is_push and sent == head
    settings = replace(settings, python=find_python(settings.python))
    with trees.copy_of(repository.commit_of_index() if is_staged else sent, store):
        return _test(settings, base, (), ())


def _test(settings: Settings, base: str, untracked: Sequence[str], edited: Sequence[str]) -> int:
    with Project(settings, tracked_only=True) as project:
        if {project.suite, as_stored(project.suite)}.isdisjoint(project.store.recorded_suites()):
            why = f"the evidence is for another suite than that of {project.interpreter.path}"
            return _skip(why, _recording_advice(settings))
        if base and _is_unread_documentation(project, project.repository.differing(base)):
            return _skip("the change affects none")

        trees.import_from_own_tree(project)
        drafts = (path for path in untracked if path.endswith(".py") and is_test_code(path))
        if ignored := [f"--ignore={project.root / path}" for path in drafts]:
            own = project.environment.get("PYTEST_ADDOPTS", "")
            project.environment["PYTEST_ADDOPTS"] = f"{own} {shlex.join(ignored)}"
        report = _report_on(project, base or "HEAD")
    if not report:
        return _skip("the change affects none")

    from fastci_action.report.terminal import Terminal

    note = f"Tests see these as they are on disk, not as committed: {_listed(edited)}."
    Terminal().report(replace(report, notes=(*report.notes, *[note] * bool(edited))))
    return int(report.verdict != "passed")


def _report_on(project: Project, base: str) -> "Report | None":
    """None if there is nothing to run or to import. Coverage is then not worth the wait."""
    from fastci_action import pipeline
    from fastci_action.execute.pool import WorkerPool
    from fastci_action.execute.progress import Progress
    from fastci_action.report.reproduce import for_readers

    with WorkerPool(project, Progress()) as pool:
        run = pipeline.make_plan(pool, base)
        if not (run.plan.reasons or run.plan.was_collected):
            return None
        return for_readers(pipeline.carry_out(pool, run), project)


def _is_unread_documentation(project: Project, changed: Sequence[str]) -> bool:
    """That is no reason to test again the earlier commits, which the evidence may predate."""
    evidence = all(map(is_documentation, changed)) and project.store.evidence()
    if not evidence or evidence.snapshot.is_partial:
        return False
    before = evidence.snapshot.files
    after = {path: digest for path, digest in before.items() if path not in changed}
    after.update((path, project.files[path]) for path in changed if path in project.files)
    impact = impact_of(Graph(evidence, revision_between(project, evidence, before, after)))
    return not (impact.needs_collection or impact.reasons or impact.everything)


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(sorted(paths)[:_MOST_NAMED]) + ", ..." * (len(paths) > _MOST_NAMED)


def _recording_advice(settings: Settings) -> str:
    passed_on = ["--", *settings.pytest_args] if settings.pytest_args else []
    return f"Run, in the project's environment: {shlex.join(['fastci', 'record', *passed_on])}"


def _skip(why: str, *advice: str) -> int:
    print(f"FastCI ran no test: {why}.", *advice, sep="\n")
    return 0
