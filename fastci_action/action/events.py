"""What the Action does for each event, and against which base."""

import os
from dataclasses import dataclass
from typing import Literal

from fastci_action.action.suite import input_text
from fastci_action.errors import UserError
from fastci_action.publish.origin import event_name, event_payload


@dataclass(frozen=True)
class Job:
    """`verify` is a run with nothing pruned, reduced or left out for a budget."""

    kind: Literal["record", "run", "verify"]
    base: str = ""
    head: str | None = None
    is_full: bool = False  # a recording that trusts no earlier one


def current_job() -> Job:
    event, payload = event_name(), event_payload()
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


def is_relayed() -> bool:
    """The step publishes the reports of another workflow's run."""
    return bool(input_text("reports")) and event_name() == "workflow_run"


def has_relayed_run_failed() -> bool:
    return event_payload()["workflow_run"].get("conclusion") not in (None, "success")
