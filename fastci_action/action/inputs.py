"""The Action's inputs, which arrive as FASTCI_INPUT_* variables."""

import json
import os
import re
import shlex
from argparse import ArgumentTypeError, Namespace
from hashlib import blake2b
from pathlib import Path

import msgspec

from fastci_action.action.suite import input_text, suite_name
from fastci_action.commands.options import MAX_SHARDS, SHARD_SECONDS, duration
from fastci_action.errors import UserError
from fastci_action.project.settings import Settings, load_settings
from fastci_action.shards.model import Shard, parse_shard


class _NeededJob(msgspec.Struct):
    result: str


def _checked(name: str, pattern: str, expected: str) -> str:
    if input_text(name) and not re.fullmatch(pattern, input_text(name), re.IGNORECASE):
        raise UserError(f"the input {name} is {input_text(name)!r}; it takes {expected}")
    return input_text(name).lower()


def _duration(name: str) -> float | None:
    try:
        return duration(input_text(name)) if input_text(name) else None
    except ArgumentTypeError as error:
        raise UserError(f"the input {name}: {error}") from error


def digest(*values: object) -> str:
    return blake2b(json.dumps(values).encode(), digest_size=8).hexdigest()


def name_digest() -> str:
    return digest(suite_name())


def folder() -> Path:
    """The suite's own, which the step `prepare` chose."""
    return Path(input_text("folder"))


def shard() -> Shard | str:
    """Or else "plan", "merge" or ""."""
    given = _checked("shard", r"plan|merge|\d+ ?/ ?\d+", "plan, merge or a shard such as 2/3")
    if given and input_text("reports"):
        raise UserError("the input shard does not go with reports. Publish in a later step.")
    return parse_shard(given) if "/" in given else given


def shard_limits() -> tuple[int, float]:
    most, seconds = _checked("max-shards", r"[1-9]\d*", "1 or more"), _duration("shard-time")
    return int(most or MAX_SHARDS), SHARD_SECONDS if seconds is None else seconds


def is_shadow() -> bool:
    return _checked("shadow", "true|false", "true or false") == "true"


def check_comment() -> None:
    _checked("comment", "true|false", "true or false")


def needed_jobs() -> dict[str, str]:
    """The result of each that was not skipped."""
    try:
        jobs = msgspec.json.decode(input_text("needs") or "{}", type=dict[str, _NeededJob])
    except msgspec.DecodeError as error:
        raise UserError(f"the input needs takes ${{{{ toJSON(needs) }}}}: {error}") from error
    return {name: job.result for name, job in jobs.items() if job.result != "skipped"}


def least_patch_coverage() -> float:
    percentage = r"(100(\.0+)?|\d?\d(\.\d+)?) ?%?"
    return float(_checked("min-patch-coverage", percentage, "0 to 100").rstrip("%") or 0)


def settings() -> Settings:
    gpus = _checked("gpus", r"\d+", "a whole number")
    try:
        pytest_args = shlex.split(input_text("pytest-args"))
    except ValueError as error:
        raise UserError(
            f"the input pytest-args is not quoted as a shell would have it: {error}"
        ) from error
    if input_text("tests"):
        # Under one name on every runner, as pytest's arguments tell suites apart.
        listing = Path(os.environ["RUNNER_TEMP"], f"fastci-tests-{name_digest()}.txt")
        listing.write_text(input_text("tests") + "\n", encoding="utf-8")
        pytest_args.append(f"@{os.path.relpath(listing)}")
    given = Namespace(
        python=input_text("python") or None,
        passed_on=pytest_args,
        launcher=input_text("launcher") or None,
        cluster=_checked("cluster", "auto|sim|off", "auto, sim or off") or None,
        gpus=int(gpus) if gpus else None,
        topology=input_text("topology") or None,
        budget=_duration("budget"),
    )
    return load_settings(Path.cwd(), given)
