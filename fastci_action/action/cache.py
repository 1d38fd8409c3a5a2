"""The keys of the evidence in the Actions cache. Each names the commit that was recorded."""

import os
from itertools import takewhile

import git

from fastci_action.action.events import Job

_MOST_ANCESTORS = 8  # the cache takes ten keys, with the exact one and the one for any commit


def entry_key(suite: str, commit: str) -> str:
    """An entry cannot be overwritten, so each run has a key of its own."""
    run = (os.environ.get(name, "") for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT"))
    return "-".join([suite, commit, *run])


def restore_keys(suite: str, ancestors: list[str]) -> str:
    """The first that matches wins, and of its entries the newest."""
    return "\n".join([*(f"{suite}-{commit}-" for commit in ancestors), f"{suite}-"])


def nearest_ancestors(job: Job) -> list[str]:
    """The commits whose evidence would suit the job best, the best first."""
    is_shallow = _git("rev-parse", "--is-shallow-repository") == ["true"]
    if is_shallow and len(_known_ancestors(job)) < _MOST_ANCESTORS:
        head = _git("rev-parse", "HEAD")
        _git("fetch", "--no-tags", f"--deepen={_MOST_ANCESTORS}", "origin", *head)
    return _known_ancestors(job)


def _known_ancestors(job: Job) -> list[str]:
    parents = _parents("HEAD")
    if job.head and parents[1:] == [job.head]:  # a trial merge
        found = parents[:1]
    else:
        found = _git("merge-base", job.base or "HEAD", "HEAD") or _git("rev-parse", "HEAD")
    while found and len(found) < _MOST_ANCESTORS and (parents := _parents(found[-1])):
        found.append(parents[0])
    return found


def _parents(commit: str) -> list[str]:
    """Also those that a shallow clone lacks."""
    after_tree = _git("cat-file", "commit", commit)[2:]
    fields = zip(after_tree[::2], after_tree[1::2], strict=False)
    return [value for _, value in takewhile(lambda field: field[0] == "parent", fields)]


def _git(command: str, *arguments: str) -> list[str]:
    """The words that it prints, and none if it fails."""
    repository = git.Git()
    repository.update_environment(GIT_TERMINAL_PROMPT="0")
    try:
        answer: str = getattr(repository, command)(*arguments)
    except git.GitCommandError:
        return []
    return answer.split()
