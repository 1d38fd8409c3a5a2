"""The Action's inputs, which arrive as FASTCI_INPUT_* variables."""

import json
import os
import re
import shlex
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from fastci_action.cli import duration
from fastci_action.errors import UserError
from fastci_action.project.settings import Settings, load_settings


def text(name: str) -> str:
    return os.environ.get(f"FASTCI_INPUT_{name.upper().replace('-', '_')}", "").strip()


def _checked(name: str, pattern: str, expected: str) -> str:
    if text(name) and not re.fullmatch(pattern, text(name), re.IGNORECASE):
        raise UserError(f"the input {name} is {text(name)!r}; it takes {expected}")
    return text(name).lower()


def suite_name() -> str:
    """With the values of the matrix, so that its legs do not overwrite each other."""
    values = (json.loads(text("matrix") or "null") or {}).values()
    legs = (each if isinstance(each, str) else json.dumps(each) for each in values)
    return ", ".join(filter(None, [text("name"), *legs]))


def wants_comment() -> bool:
    return _checked("comment", "true|false", "true or false") != "false"


def least_patch_coverage() -> float:
    percentage = r"(100(\.0+)?|\d?\d(\.\d+)?) ?%?"
    return float(_checked("min-patch-coverage", percentage, "0 to 100").rstrip("%") or 0)


def settings() -> Settings:
    gpus = _checked("gpus", r"\d+", "a whole number")
    try:
        pytest_args = shlex.split(text("pytest-args"))
    except ValueError as error:
        raise UserError(
            f"the input pytest-args is not quoted as a shell would have it: {error}"
        ) from error
    try:
        budget = duration(text("budget")) if text("budget") else None
    except ArgumentTypeError as error:
        raise UserError(f"the input budget: {error}") from error
    given = Namespace(
        python=text("python") or None,
        passed_on=pytest_args,
        launcher=text("launcher") or None,
        cluster=_checked("cluster", "auto|sim|off", "auto, sim or off") or None,
        gpus=int(gpus) if gpus else None,
        topology=text("topology") or None,
        budget=budget,
    )
    return load_settings(Path.cwd(), given)
