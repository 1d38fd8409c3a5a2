"""The commits of a replay, and the temporary work tree in which they are tested."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import git

from fastci_action.errors import UserError
from fastci_action.project.environment import USERS_TREE, git_environment
from fastci_action.project.repository import Repository

_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".coverage", ".fastci"}
_MOST_COPIED = 10 << 30  # bytes, of one ignored file or folder
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_BLOCK = 4096
_NO_HOOKS = f"core.hooksPath={os.devnull}"


class Step(NamedTuple):
    commit: str
    parent: str
    subject: str


def steps_in(commits: str, paths: Sequence[str]) -> list[Step]:
    """Along first parents, the oldest first."""
    log = _git_in(Repository(Path.cwd()).root).log
    if ".." not in commits:
        raise UserError(f"{commits!r} is no range of commits such as main~30..main")
    options = ("--first-parent", "--reverse", "--format=%H", "--end-of-options")
    try:
        found = log(*options, commits, "--", *map(os.path.abspath, paths)).split()
    except git.GitCommandError as error:
        raise UserError(f"git cannot list {commits!r}: {error.stderr.strip()}") from error
    described = (log("-1", "--format=%P%x00%s", each).split("\0") for each in found)
    steps = [
        Step(commit, parents.split()[0], subject)
        for commit, (parents, subject) in zip(found, described, strict=True)
        if parents
    ]
    if not steps:
        raise UserError(f"{commits} holds no commit" + " that touches those paths" * bool(paths))
    return steps


class Checkout(ExitStack):
    """While it is open, it is the working directory, and tests import the project from it."""

    def __init__(self, name: str, besides: Path, copies: bool = True) -> None:
        """It replaces what a killed replay of that `name` left. `besides` is the store.

        Unless it `copies` the ignored files, it links them, and tests write to the user's.
        """
        super().__init__()
        self._copies = copies
        self._prefix, self._store = f"fastci-replay-{name}-", besides
        users = Repository(Path.cwd()).root
        self._folder = Path.cwd().relative_to(users)
        with ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix=self._prefix, ignore_cleanup_errors=True)
            self.root = Path(stack.enter_context(scratch)).resolve() / users.name
            self._add_tree(users, self.root, stack)
            stack.callback(os.chdir, Path.cwd())
            os.environ[USERS_TREE] = str(users)
            stack.callback(os.environ.pop, USERS_TREE)
            self.push(stack.pop_all())

    def visit(self, commit: str) -> None:
        try:
            git.Git(self.root)(c=_NO_HOOKS).checkout(
                "--quiet", "--force", "--no-recurse-submodules", "--detach", commit, "--"
            )
        except git.GitCommandError as error:
            raise UserError(f"git cannot check out {commit}: {error.stderr.strip()}") from error
        if not (self.root / self._folder).is_dir():
            raise UserError(f"{commit:.8} has no folder {self._folder}")
        os.chdir(self.root / self._folder)

    def _add_tree(self, users: Path, ours: Path, stack: ExitStack) -> None:
        """With today's submodules and ignored files, which are part of the environment."""
        repository = _git_in(users)
        self._remove_trees(repository)
        stack.callback(self._remove_trees, repository)
        try:
            repository(c=_NO_HOOKS).worktree("add", "--quiet", "--detach", ours)
        except git.GitCommandError as error:
            raise UserError(f"git cannot add a work tree: {error.stderr.strip()}") from error
        for entry in repository.ls_files("-z", "--stage").split("\0"):
            path = entry.partition("\t")[2]
            if entry.startswith("160000") and (users / path / ".git").exists():
                self._add_tree(users / path, ours / path, stack)
        ignored = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for path in repository.ls_files(*ignored).split("\0")[:-1]:
            if self._copies:
                _check_size(users / path, min(_MOST_COPIED, shutil.disk_usage(ours).free // 2))
            self._lend(users / path, ours / path)

    def _remove_trees(self, repository: git.Git) -> None:
        for line in repository.worktree("list", "--porcelain").splitlines():
            kind, _, path = line.partition(" ")
            if kind == "worktree" and f"/{self._prefix}" in path:
                repository.worktree("remove", "--force", path, with_exceptions=False)

    def _lend(self, source: Path, target: Path) -> None:
        """A copy, so that tests write to none of the user's files."""
        if source.name in _CACHES or source.is_relative_to(self._store) or os.path.lexists(target):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or (source.is_file() and not self._copies):  # which may be relative
            target.symlink_to(source.resolve())
        elif source.is_file():
            shutil.copy2(source, target)
        elif source.is_dir():
            target.mkdir()  # no link, which a pattern such as `data/` would not ignore
            is_linked = _is_environment(source) or not self._copies
            for each in source.iterdir():
                if is_linked:
                    (target / each.name).symlink_to(each)
                else:
                    self._lend(each, target / each.name)


def _git_in(root: Path) -> git.Git:
    repository = git.Git(root)
    repository.update_environment(**git_environment(root))
    return repository


def _is_environment(path: Path) -> bool:
    """Tests use it where it is, whatever the work tree."""
    return any((path / name).exists() for name in _ENVIRONMENTS)


def _sizes(path: Path) -> Iterator[int]:
    yield _BLOCK + path.lstat().st_size
    if path.is_dir() and not path.is_symlink() and not _is_environment(path):
        for each in path.iterdir():
            yield from _sizes(each)


def _check_size(path: Path, most: int) -> None:
    if any(total > most for total in accumulate(_sizes(path))):
        raise UserError(
            f"{path} is over {most >> 20:,} MiB, too large to copy for the replay. If no test "
            "writes there, move it elsewhere and leave a symbolic link."
        )
