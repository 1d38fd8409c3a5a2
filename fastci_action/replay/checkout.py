"""Moves the work tree from commit to commit, and back, also after a kill.

As `git bisect` does, it uses the project's own tree: an editable install would not see another.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import git
import msgspec

from fastci_action.errors import UserError
from fastci_action.project.repository import Repository
from fastci_action.replay.mutations import Fault


class Step(NamedTuple):
    commit: str
    parent: str
    subject: str


class _Away(msgspec.Struct):
    home: str  # a branch or a commit
    visited: list[str] = []
    mutated: str = ""
    format: int = 1


class Checkout:
    def __init__(self, folder: Path) -> None:
        self.root = Repository(Path.cwd()).root
        self._git, self._note = git.Git(self.root), folder / "away.json"
        if self._note.exists():
            with suppress(msgspec.DecodeError):
                self._away = msgspec.json.decode(self._note.read_bytes(), type=_Away)
                self.go_home()
        if changed := self._git.status("--porcelain", "--untracked-files=no"):
            raise UserError(f"a replay checks out other commits. First commit or stash:\n{changed}")
        self._away = _Away(self._branch() or self._git.rev_parse("HEAD"))

    def steps(self, commits: str, paths: Sequence[str]) -> list[Step]:
        """Along first parents, the oldest first."""
        if ".." not in commits:
            raise UserError(f"{commits!r} is no range of commits such as main~30..main")
        options = ("--first-parent", "--reverse", "--format=%H", "--end-of-options")
        try:
            found = self._git.log(*options, commits, "--", *map(os.path.abspath, paths)).split()
        except git.GitCommandError as error:
            raise UserError(f"git cannot list {commits!r}: {error.stderr.strip()}") from error
        described = (self._git.log("-1", "--format=%P%x00%s", each).split("\0") for each in found)
        steps = [
            Step(commit, parents.split()[0], subject)
            for commit, (parents, subject) in zip(found, described, strict=True)
            if parents
        ]
        if not steps:
            raise UserError(
                f"{commits} holds no commit" + " that touches those paths" * bool(paths)
            )
        return steps

    def visit(self, commit: str) -> None:
        self._away.visited = [*self._away.visited[-1:], commit]
        self._save()
        self._switch("--detach", commit)

    @contextmanager
    def with_fault(self, fault: Fault) -> Iterator[None]:
        self._away.mutated = fault.path
        self._save()
        with fault.applied(self.root):
            yield
        self._away.mutated = ""
        self._save()

    def go_home(self) -> None:
        """Unless somebody has moved on since a replay was killed."""
        if not self._branch() and self._git.rev_parse("HEAD") in self._away.visited:
            if self._away.mutated:
                self._git.restore("--", f":(literal){self._away.mutated}")
            self._switch(self._away.home.lstrip("-"))  # never an option
        self._note.unlink(missing_ok=True)

    def _switch(self, *target: str) -> None:
        try:
            self._git(c="core.hooksPath=" + os.devnull).checkout("--quiet", *target, "--")
        except git.GitCommandError as error:
            raise UserError(f"git cannot check out {target[-1]}: {error.stderr.strip()}") from error

    def _branch(self) -> str:
        branch: str = self._git.branch("--show-current")
        return branch

    def _save(self) -> None:
        self._note.write_bytes(msgspec.json.encode(self._away))
