"""`fastci demo`: the main job, on a copy of the bundled example."""

import os
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

import git

from fastci_action.commands import options
from fastci_action.commands.record import record_and_show
from fastci_action.commands.run import run_and_show
from fastci_action.errors import UserError
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings
from fastci_action.report.terminal import Terminal
from fastci_action.support import clock

# The user's own settings for git, such as signing and hooks, have no say in the copy.
_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_NAME": "FastCI demo" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "demo@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    options.add_markdown(parser)


def main(arguments: Namespace) -> int:
    """Exits 0 when FastCI has caught the pull request's bug, which is the demo going well."""
    has_torch = find_spec("torch") and find_spec("pytest")
    settings = Settings(python=sys.executable if has_torch else None, cluster="sim", gpus=2)
    outputs = [path and path.resolve() for path in (arguments.json, arguments.markdown)]
    examples, terminal, start = _examples(), Terminal(), Path.cwd()
    with tempfile.TemporaryDirectory(prefix="fastci-demo-") as folder:
        leftovers = shutil.ignore_patterns("__pycache__", ".*_cache", ".fastci")
        shutil.copytree(examples / "tiny_trainer", folder, ignore=leftovers, dirs_exist_ok=True)
        repository = git.Git(folder)
        repository.update_environment(**_GIT)
        repository.init("--initial-branch=main")
        repository.add("--all")
        repository.commit("--message=Add the trainer")
        os.chdir(folder)
        try:
            _require_torch(settings)
            terminal.line("1. On the default branch: fastci record", "bold blue")
            terminal.line("The tests of this small trainer are written for GPUs and NCCL.")
            clock.restart()
            if record_and_show(settings):
                raise UserError("the example's tests should pass before the pull request")

            terminal.line("\n2. A pull request makes only rank 0 report the loss", "bold blue")
            repository.switch("--create", "pull-request")
            repository.apply(examples / "pull_request.patch")
            repository.commit("--all", "--message=Report the loss on rank 0 only")
            terminal.diff(repository.diff("--unified=1", "main"))

            terminal.line("\n3. On the pull request: fastci run --base main", "bold blue")
            clock.restart()
            with Project(settings) as project:
                caught = run_and_show(project, "main", *outputs)
        finally:
            os.chdir(start)
    if not caught:
        raise RuntimeError("the pull request's bug was not found")
    return 0


def _examples() -> Path:
    spec = find_spec("fastci_examples")
    assert spec
    return Path(next(iter(spec.submodule_search_locations or ())))


def _require_torch(settings: Settings) -> None:
    with Project(settings) as project:
        if not project.interpreter.has_torch:
            python = project.interpreter.path
            raise UserError(f"the demo needs torch: {python} -m pip install torch numpy")
