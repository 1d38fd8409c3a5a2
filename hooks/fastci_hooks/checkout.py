"""What git says of the commit being made or pushed."""

import os
import subprocess
from pathlib import Path

from fastci_action.errors import UserError

# Besides those that locate the repository, git sets these for its hooks.
_OF_THE_COMMIT = ("GIT_AUTHOR_", "GIT_EDITOR", "GIT_EXEC_PATH", "GIT_REFLOG_ACTION")


def changed_files(*since: str) -> list[str]:
    """On disk, since a commit or else the index. Paths here are relative to the root."""
    listing = _git("diff", "--name-only", "--no-renames", "--no-relative", "-z", *since, "--")
    return listing.split("\0")[:-1]


def merge_base(ref: str) -> str:
    """With HEAD; empty if there is none."""
    try:
        return _git("merge-base", "--end-of-options", ref, "HEAD").strip()
    except UserError:
        return ""


def tracked_files() -> list[str]:
    return _git("ls-files", "--full-name", "-z", ":/").split("\0")[:-1]


def commit_of(ref: str) -> str:
    return _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()


def in_main_worktree(path: Path) -> Path:
    """The place there that corresponds to one in a linked worktree."""
    common, prefix = _git("rev-parse", "--git-common-dir", "--show-prefix").splitlines()
    return Path(common).resolve().parent / prefix / path


def enter(folder: Path) -> None:
    """Git's variables are relative to the root, where it starts a hook."""
    if index := os.environ.get("GIT_INDEX_FILE"):
        os.environ["GIT_INDEX_FILE"] = os.path.abspath(index)
    if Path(".git").exists():  # then git finds it anyway, and would take `folder` for the root
        os.environ.pop("GIT_DIR", None)
        os.environ.pop("GIT_WORK_TREE", None)
    os.chdir(folder)


def forget_git(environment: dict[str, str]) -> None:
    """A test that calls git would otherwise act on this repository, as this commit's author."""
    own = (*_git("rev-parse", "--local-env-vars").split(), *_OF_THE_COMMIT)
    for name in [name for name in environment if name.startswith(own)]:
        del environment[name]


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True)
    if done.returncode:
        raise UserError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
