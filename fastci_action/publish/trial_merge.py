"""Tests run on GitHub's trial merge, and reviewers see the lines of the pull request's head."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import git
import msgspec
from msgspec.structs import replace

from fastci_action.project.environment import git_environment
from fastci_action.report.model import Coverage, FileLines, Report
from fastci_action.report.sections import file_and_line
from fastci_action.source.lines import lines_of, numbers_in, packed, unpacked

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@", re.MULTILINE)
_MENTION = re.compile(r"(?<![\w./-])[\w./-]+\.py:\d+")
_VERBATIM = "id", "stand_in", "command", "code", "output"
_PLAIN_DIFF = "--unified=0", "--inter-hunk-context=0", "--no-color", "--no-ext-diff", "--text"


class _Hunk(NamedTuple):
    first: int  # in the merge; or the line before, if it has none there
    in_merge: int
    at_head: int


def at_head(report: Report, head: str) -> Report:
    """As it is, unless it is of a trial merge of `head` that this clone has."""
    repository, options = git.Git(), ("--verify", "--quiet", "--end-of-options")
    repository.update_environment(**git_environment(Path.cwd()))
    with suppress(git.GitCommandError):  # a partial clone may lack the head's files
        if repository.rev_parse(*options, f"{report.head}^2") == head:
            moves = _Moves(repository, report.head, head)
            moved = msgspec.convert(moves.within(msgspec.to_builtins(report)), Report)
            return replace(moved, head=head, coverage=moves.coverage(report.coverage))
    return report


class _Moves:
    def __init__(self, repository: git.Git, merge: str, head: str) -> None:
        self._repository, self._merge, self._head = repository, merge, head
        self._paths: dict[str, str | None] = {}  # of the files that differ, at the head
        self._hunks = cache(self._read_hunks)
        listing = repository.diff_tree("-r", "-z", "--name-status", "--find-renames", merge, head)
        fields = iter(listing.split("\0")[:-1])
        for status in fields:
            path = next(fields)
            self._paths[path] = (
                next(fields) if status[0] == "R" else None if status == "D" else path
            )

    def within(self, value: Any, name: str = "") -> Any:
        """Moves every location in a report's JSON, also within a sentence."""
        if isinstance(value, dict):
            return {key: self.within(each, key) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.within(each, name) for each in value]
        if not isinstance(value, str) or name in _VERBATIM:
            return value
        if name.endswith("location"):
            return self._location(value)
        return _MENTION.sub(lambda found: self._location(found[0]), value)

    def coverage(self, coverage: Coverage) -> Coverage:
        lines = coverage.lines and {
            self._path(path): self._lines(path, each) for path, each in coverage.lines.items()
        }
        uncovered = {
            self._path(path): self._numbers(path, numbers)
            for path, numbers in coverage.uncovered.items()
        }
        files = {self._path(path): each for path, each in coverage.files.items()}
        return replace(coverage, uncovered=uncovered, files=files, lines=lines)

    def _location(self, location: str) -> str:
        """A line that only the base has becomes its file."""
        path, number = file_and_line(location)
        if path not in self._paths:
            return location
        line = number and self._line(path, number)
        return f"{self._path(path)}:{line}" if line else self._path(path)

    def _lines(self, path: str, lines: FileLines) -> FileLines:
        """Merging suites finds the uncovered lines anew from these, and the percentages too.

        So the statements that only the base has still count, and are numbered after all others.
        """
        if not lines.changed or path not in self._paths:
            return lines
        after = len(lines.statements) * 8 + sum(each.at_head for each in self._hunks(path))

        def moved(bits: bytes) -> bytes:
            numbers = numbers_in(unpacked(bits))
            return packed(lines_of(self._line(path, each) or after + each for each in numbers))

        ran = lines.ran and moved(lines.ran)
        return replace(
            lines, statements=moved(lines.statements), changed=moved(lines.changed), ran=ran
        )

    def _numbers(self, path: str, numbers: Iterable[int]) -> list[int]:
        return [line for each in numbers if (line := self._line(path, each))]

    def _path(self, path: str) -> str:
        return self._paths.get(path) or path

    def _line(self, path: str, number: int) -> int | None:
        """None for one that only the base has."""
        hunks = self._hunks(path)
        if any(each.first <= number < each.first + each.in_merge for each in hunks):
            return None
        return number + sum(each.at_head - each.in_merge for each in hunks if each.first < number)

    def _read_hunks(self, path: str) -> list[_Hunk]:
        if path not in self._paths:
            return []
        if not (other := self._paths[path]):
            return [_Hunk(1, sys.maxsize, 0)]
        blobs = f"{self._merge}:{path}", f"{self._head}:{other}"
        patch = self._repository.diff(*_PLAIN_DIFF, "--no-textconv", *blobs)
        return [_Hunk(int(n), int(old or 1), int(new or 1)) for n, old, new in _HUNK.findall(patch)]
