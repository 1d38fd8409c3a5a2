"""What the Action does for each event, against which base, and for which pull request."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fastci_action.errors import UserError


@dataclass(frozen=True)
class Job:
    """`verify` is a run with nothing pruned, shrunk or left out for a budget."""

    kind: Literal["record", "run", "verify"]
    base: str = ""
    head: str | None = None
    is_full: bool = False  # a recording that trusts no earlier one


@dataclass(frozen=True)
class Origin:
    """The pull request that a report is about: by its number, or else by its head."""

    pull_request: int | None
    head: str | None = None  # post only while the pull request is at this commit
    repository: str = ""
    branch: str = ""

    @property
    def label(self) -> str:
        """By which the API finds a branch's pull requests."""
        return f"{self.repository.partition('/')[0]}:{self.branch}"


def event_name() -> str:
    return os.environ.get("GITHUB_EVENT_NAME", "")


def current_job() -> Job:
    event, payload = event_name(), _payload()
    if event in ("pull_request_target", "workflow_run"):
        raise UserError(
            f"{event} has secrets and a write token, and tests run a pull request's code. "
            "Run the tests on pull_request."
        )
    if event == "pull_request":
        details = payload["pull_request"]
        return Job("run", details["base"]["sha"], details["head"]["sha"])
    if event == "merge_group":
        return Job("verify", payload["merge_group"]["base_sha"])
    if event == "schedule":  # always on the default branch
        return Job("record", is_full=True)
    default = payload["repository"]["default_branch"]
    is_on_default = os.environ["GITHUB_REF"] == f"refs/heads/{default}"
    # Others, such as issue_comment, name the default branch whatever code they are about.
    if is_on_default and event in ("push", "workflow_dispatch", "repository_dispatch"):
        return Job("record")
    return Job("verify", f"origin/{default}")


def current_origin() -> Origin | None:
    """From what GitHub says of the event, and never from a report."""
    if event_name() == "pull_request":
        details = _payload()["pull_request"]
        return Origin(details["number"], details["head"]["sha"])
    if event_name() == "workflow_run":
        run = _payload()["workflow_run"]  # whose `pull_requests` is empty for a fork
        if run["event"] == "pull_request" and (repository := run["head_repository"]):
            return Origin(None, run["head_sha"], repository["full_name"], run["head_branch"])
    return None


def has_relayed_run_failed() -> bool:
    return _payload()["workflow_run"].get("conclusion") not in (None, "success")


def _payload() -> Any:
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
