"""The hooks that run the tests which a commit or a push can break."""

import argparse
import gc
from pathlib import Path

from fastci_action.__main__ import forget_project_paths
from fastci_action.cli import exit_status
from fastci_action.commands.options import duration

_COMMIT_BUDGET = 20


def before_commit() -> int:
    parser = _parser("fastci-affected-tests", "Runs the riskiest tests that a commit can break.")
    parser.add_argument(
        "--budget",
        type=duration,
        default=_COMMIT_BUDGET,
        metavar="DURATION",
        help="run the riskiest tests that fit (default: %(default)ss)",
    )
    parser.set_defaults(fail_fast=True)
    return _main(parser.parse_args(), is_push=False)


def before_push() -> int:
    parser = _parser("fastci-before-push", "Runs all the tests that a push can break.")
    return _main(parser.parse_args(), is_push=True)


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=name, description=description)
    add = parser.add_argument
    add("--python", metavar="PATH", help="the project's interpreter (default: looked for)")
    add("--store", type=Path, metavar="DIR", help="where evidence is kept (default: .fastci)")
    add("--directory", type=Path, default=Path(), metavar="DIR", help="where pytest is run")
    add("passed_on", nargs="*", metavar="-- PYTEST_ARGS")
    return parser


def _main(arguments: argparse.Namespace, is_push: bool) -> int:
    forget_project_paths()
    gc.set_threshold(200_000)  # as the command does
    from fastci_hooks.testing import run_hook

    return exit_status(lambda: run_hook(arguments, is_push))
