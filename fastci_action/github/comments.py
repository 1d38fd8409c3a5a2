"""Keeps one comment on a pull request up to date."""

import os
from dataclasses import dataclass
from hashlib import blake2b

import github
import requests
from msgspec.structs import replace

from fastci_action.errors import UserError
from fastci_action.report.markdown import render
from fastci_action.report.model import Report

WORKFLOW_LOGIN = "github-actions[bot]"
_LONGEST_RATE_LIMIT_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Destination:
    pull_request: int
    name: str = ""  # of the suite: each has a comment of its own
    author: str = WORKFLOW_LOGIN
    head: str | None = None  # post only while the pull request is at this commit


def publish(report: Report, destination: Destination) -> str:
    """Returns a sentence on what it did."""
    missing = [name for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY") if not os.environ.get(name)]
    if missing:
        raise UserError(f"set {' and '.join(missing)} to post a comment")
    # POST is not retried: after a server error the comment may exist all the same.
    retry = github.GithubRetry(
        total=3, backoff_factor=0.5, max_rate_limit_wait=_LONGEST_RATE_LIMIT_WAIT_SECONDS
    )
    retry.allowed_methods = frozenset({"GET", "PATCH"})
    client = github.Github(
        auth=github.Auth.Token(os.environ["GITHUB_TOKEN"]),
        base_url=os.environ.get("GITHUB_API_URL") or github.Consts.DEFAULT_BASE_URL,
        per_page=100,
        retry=retry,
        lazy=True,
    )
    try:
        with client:
            return _post(client.get_repo(os.environ["GITHUB_REPOSITORY"]), report, destination)
    except github.GithubException as error:
        advice = " The token needs `pull-requests: write`, which a fork's never has."
        refusal = f"GitHub did not take the comment: {error}."
        raise UserError(refusal + advice * (error.status == 403)) from error
    except requests.RequestException as error:
        raise UserError(f"GitHub could not be reached: {error}") from error


def _post(
    repository: github.Repository.Repository, report: Report, destination: Destination
) -> str:
    pull_request = repository.get_pull(destination.pull_request)
    if destination.head and pull_request.head.sha != destination.head:
        return "The pull request has a newer commit, so the comment is left to that run."
    issue = repository.get_issue(destination.pull_request)
    suite = blake2b(destination.name.encode(), digest_size=6).hexdigest()
    marker = f"<!-- fastci {suite} -->"
    body = f"{marker}\n{render(replace(report, name=destination.name))}"
    for comment in issue.get_comments():
        # Anyone can paste the marker, so the author must match too.
        if (
            comment.body.startswith(marker)
            and comment.user
            and comment.user.login == destination.author
        ):
            comment.edit(body)
            return "The comment was updated."
    issue.create_comment(body)
    return "The comment was posted."
