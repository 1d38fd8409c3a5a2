"""What selection takes and gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

from fastci_action.source.diff import Diff, Edit
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Outline

# The plugin notes these in place of a file's path.
CONDITION = "<condition>"  # of a mark, in a string
DOCSTRINGS = "<docstrings> "  # and a file, one of whose docstrings `inspect` was asked for
ALIVE = "<alive> "  # and a class of which an instance outlasts collection
HIDDEN = "<hidden> "  # and a file and a name in it, whose value cannot be watched for changes
REFUSED = "<refused>"  # a call, for its arguments, with a `TypeError`
SOURCE = "<source>"  # any Python file, which a program other than Python may read
METADATA = "<metadata> "  # and the name of the installed package whose description was read
FETCHED = "<fetched> "  # and a file, and the last part of a name that it gave `import_module`
MISSED = "<missed> "  # and the last part of the name of a submodule that could not be found
SIGNATURES = "<signatures> "  # and a file: the project's own code read some of those in it
LIBRARY_READ = "<library read> "  # and a file: a library read a signature or source there
PACKAGE = "<package> "  # and the name of a top-level module that was imported, or sought
PATH = "<path> "  # and a folder that was on `sys.path`
VARIABLE = "<variable> "  # and the name of one that was read, or "*" for a scan of them all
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
    # For these two, False means that it may have changed: its fingerprint is another clone's.
    variables: Mapping[str, bool] = field(default_factory=dict)
    inputs: Mapping[str, bool] = field(default_factory=dict)  # that git does not list
    redescribed: frozenset[str] = frozenset()  # packaging files that build and test as before
    read_text: Callable[[str], str] = lambda _: ""  # of a data file as it is on disk
    reworded_lines: Callable[[str], Lines] = lambda _: 0  # of the old text, comments included
    is_library_module: Callable[[tuple[str, ...]], bool] = lambda _: True  # or else an attribute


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
    awaits_collection: bool = False  # more may follow from what the imports then run
    imports_at_risk: dict[str, Cause] = field(default_factory=dict)  # their top level is affected
    # New files of tests that reach every test, should the suite turn out to hold them.
    if_collected: dict[str, Reason] = field(default_factory=dict)
    # The files that differ, each with the functions that have changed places in it.
    changed: dict[str, set[str]] = field(default_factory=dict)

    def take_tests_of(self, other: "Impact") -> None:
        self.needs_collection |= other.needs_collection
        for test, reasons in other.reasons.items():
            for reason in reasons:
                self.add(test, reason)

    def add(self, test: str, reason: Reason) -> None:
        reasons = self.reasons.setdefault(test, [])
        if reason not in reasons:
            reasons.append(reason)

    def add_everything(self, reason: Reason) -> None:
        self.everything = self.everything or reason
        self.needs_collection = True


class NarrowImpact(Impact):
    """Of what differs, or cannot be compared, on every run. That must not select every test."""

    def add_everything(self, reason: Reason) -> None:
        pass
