"""What selection takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

from fastci_action.source.diff import Diff, Edit
from fastci_action.source.outline import Outline

# The plugin notes these in place of a file's path.
CONDITION = "<condition>"  # of a mark, in a string
METADATA = "<metadata> "  # and the name of the installed package whose description was read
MISSED = "<missed> "  # and the last part of the name of a submodule that could not be found
ROOT = "<root> "  # and the folder on `sys.path` in which a module was found


def fixture_path(name: str) -> str:
    """Of a fixture that is asked for only as a test runs."""
    return f"<fixture> {name}"


def searched_path(path: str) -> str:
    """Of the files with this one's suffix, if doctest or a plugin searches any for tests."""
    return f"<searched> {PurePosixPath(path).suffix}"


@dataclass(frozen=True)
class Revision:
    """How the project differs from the one that was recorded."""

    files: Mapping[str, Literal["added", "removed", "modified"]]
    lasting_folders: frozenset[str]  # those that both versions have
    diffs: Mapping[str, Diff]  # of the Python files among them
    # Every Python file, analysed when it is first asked for.
    old: Mapping[str, Outline]
    new: Mapping[str, Outline]
    # Those that came or went, with their top-level modules.
    packages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    variables: Sequence[str] = ()
    redescribed: frozenset[str] = frozenset()  # packaging files that build and test as before


@dataclass(frozen=True)
class Cause:
    """The part of a change that something follows from."""

    name: str  # a function, a variable or a file
    path: str
    line: int = 0
    edit: Edit | None = field(default=None, compare=False)
    trail: tuple[str, ...] = field(default=(), compare=False)  # the steps from there to here

    def then(self, step: str) -> "Cause":
        return replace(self, trail=(*self.trail, step))

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    def __str__(self) -> str:
        return self.path if self.name == self.path else f"{self.name} ({self.location})"


@dataclass(frozen=True)
class Reason:
    """Why a test must run.

    Kinds: it `runs` a changed statement of a function; it `depends` on the change in another way;
    the test `itself` is new or changed; or the evidence leaves FastCI `unsure`. A test that
    needs a real GPU got `stuck` before it could meet the change, so running it here shows nothing.
    """

    kind: Literal["runs", "depends", "itself", "unsure", "stuck"]
    text: str
    cause: Cause | None = None


@dataclass
class Impact:
    """What a revision can reach, among the recorded tests."""

    reasons: dict[str, list[Reason]] = field(default_factory=dict)
    everything: Reason | None = None
    # The list of tests may differ, or an import may be broken: only pytest can tell.
    needs_collection: bool = False
    imports_at_risk: dict[str, Cause] = field(default_factory=dict)  # their top level is affected
    # New files of tests that reach every test, should the suite turn out to hold them.
    if_collected: dict[str, Reason] = field(default_factory=dict)

    def add(self, test: str, reason: Reason) -> None:
        reasons = self.reasons.setdefault(test, [])
        if reason not in reasons:
            reasons.append(reason)

    def add_everything(self, reason: Reason) -> None:
        self.everything = self.everything or reason
        self.needs_collection = True
