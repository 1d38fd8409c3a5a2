"""Keeps one comment on a pull request up to date."""

import os
import time

import github
import requests
from github.Issue import Issue
from github.IssueComment import IssueComment
from github.Repository import Repository

from fastci_action.errors import UserError
from fastci_action.publish.origin import Origin
from fastci_action.publish.thread import Thread

_ATTEMPTS = 4
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 65  # GitHub asks for a minute where it names no time


def post(thread: Thread, text: str, only_replaces: bool = False) -> str:
    """Returns a sentence on what it did."""
    missing = [name for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY") if not os.environ.get(name)]
    if missing:
        raise UserError(f"set {' and '.join(missing)} to post a comment")
    # No single request is sent again, since after an error the comment may exist all the same.
    with github.Github(
        auth=github.Auth.Token(os.environ["GITHUB_TOKEN"]),
        base_url=os.environ.get("GITHUB_API_URL") or github.Consts.DEFAULT_BASE_URL,
        per_page=100,
        retry=None,
        seconds_between_requests=None,
        seconds_between_writes=None,
        lazy=True,
    ) as client:
        repository, attempt = client.get_repo(os.environ["GITHUB_REPOSITORY"]), 0
        while True:
            try:
                return _post(repository, thread, text, only_replaces)
            except (github.GithubException, requests.RequestException) as error:
                wait, attempt = _seconds_to_wait(error, attempt), attempt + 1
                if wait is None or wait > _LONGEST_WAIT_SECONDS or attempt == _ATTEMPTS:
                    raise UserError(_explained(error)) from error
                time.sleep(wait)


def _post(repository: Repository, thread: Thread, text: str, only_replaces: bool) -> str:
    origin = thread.origin
    number = origin.pull_request or _pull_request_of(repository, origin)
    if not number:
        return "No single open pull request is at this commit, so nothing was posted."
    issue, body = repository.get_issue(number), thread.body(text)
    ours = _comments(issue, thread.author, thread)
    # As late as can be, so that a newer run has no time to finish before this one writes.
    if origin.head and repository.get_pull(number).head.sha != origin.head:
        return "The pull request has a newer commit, so the comment is left to that run."
    if only_replaces and not ours:
        return "There is no comment to replace."
    done = "updated" if ours else "posted"
    if not ours:
        author = issue.create_comment(body).user.login  # the token may be of another
        ours = _comments(issue, author, thread)  # another run may have done the same
    if ours and ours[0].body != body:
        ours[0].edit(body)
    for duplicate in ours[1:]:
        duplicate.delete()
    return f"The comment was {done}."


def _pull_request_of(repository: Repository, origin: Origin) -> int | None:
    numbers = [
        each.number
        for each in repository.get_pulls(state="open", head=origin.label)
        if each.head.sha == origin.head
        and each.head.repo
        and each.head.repo.full_name == origin.repository
    ]
    return numbers[0] if len(numbers) == 1 else None


def _comments(issue: Issue, author: str, thread: Thread) -> list[IssueComment]:
    """Anyone can paste the marker, so the author must match too."""
    listed = {each.id: each for each in issue.get_comments() if each.user}
    bodies = {number: each.body for number, each in listed.items() if each.user.login == author}
    return [listed[number] for number in thread.own(bodies)]


def _seconds_to_wait(error: Exception, attempt: int) -> float | None:
    """None if another attempt would end in the same way."""
    if not isinstance(error, github.GithubException) or error.status >= 500:
        return _FIRST_WAIT_SECONDS * 4.0**attempt
    if error.status == 404:  # as when the comment was deleted after it was listed
        return 0
    return _rate_limit(error)


def _rate_limit(error: github.GithubException) -> float | None:
    headers = error.headers or {}
    if headers.get("retry-after", "").isdecimal():
        return int(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and "x-ratelimit-reset" in headers:
        return max(0, int(headers["x-ratelimit-reset"]) + 1 - time.time())
    is_limited = error.status == 429 or isinstance(error, github.RateLimitExceededException)
    return 60 if is_limited else None


def _explained(error: Exception) -> str:
    if not isinstance(error, github.GithubException):
        return f"GitHub could not be reached: {error}"
    refusal = f"GitHub did not take the comment: {error}."
    if (wait := _rate_limit(error)) is not None:
        return f"{refusal} Its rate limit lifts in {wait:.0f} s."
    advice = (
        " The token needs `pull-requests: write`. A fork's never has it, so its comment"
        " takes a second workflow, on workflow_run."
    )
    return refusal + advice * (error.status == 403)
