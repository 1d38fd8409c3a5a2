"""The workflow's event, and the pull request that it is about."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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


def current_origin() -> Origin | None:
    """From what GitHub says of the event, and never from a report."""
    if event_name() == "pull_request":
        details = event_payload()["pull_request"]
        return Origin(details["number"], details["head"]["sha"])
    if event_name() == "workflow_run":
        run = event_payload()["workflow_run"]  # whose `pull_requests` is empty for a fork
        if run["event"] == "pull_request" and (repository := run["head_repository"]):
            return Origin(None, run["head_sha"], repository["full_name"], run["head_branch"])
    return None


def event_payload() -> Any:
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
