"""Reads two versions of the project, the recorded one and another, into a `Revision`."""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from posixpath import basename, dirname

import msgspec

from fastci_action.evidence.model import Evidence
from fastci_action.project.context import Project
from fastci_action.select import Revision
from fastci_action.source.countable import Countable
from fastci_action.source.diff import diff
from fastci_action.source.outline import Outline
from fastci_action.source.packaging import PACKAGING_FILES, differs_only_in_description
from fastci_action.source.roles import is_test_code

_COVERAGE_SETTINGS = {".coveragerc", ".coveragerc.toml", "pyproject.toml", "setup.cfg", "tox.ini"}


class Outlines(Mapping[str, Outline]):
    """Of the Python files among `files`, a table from path to content hash."""

    def __init__(
        self, project: Project, files: Mapping[str, str], known: dict[str, Outline]
    ) -> None:
        self._project, self._known = project, known
        self._hashes = {path: digest for path, digest in files.items() if path.endswith(".py")}

    def __getitem__(self, path: str) -> Outline:
        digest = self._hashes[path]
        if digest not in self._known:
            stored = self._project.store.outline(digest, self._project.outline_version)
            encoded = stored or self._project.analyser.outline(self.source(path))
            self._known[digest] = msgspec.json.decode(encoded, type=Outline)
        return self._known[digest]

    def source(self, path: str) -> bytes:
        return content_of(self._project, path, self._hashes[path])

    def __contains__(self, path: object) -> bool:
        return path in self._hashes

    def __iter__(self) -> Iterator[str]:
        return iter(self._hashes)

    def __len__(self) -> int:
        return len(self._hashes)


def content_of(project: Project, path: str, digest: str) -> bytes:
    if project.files.get(path) == digest:
        file = project.root / path
        return file.read_bytes() if file.is_file() else b""  # a sparse checkout may lack it
    stored = project.store.source(digest)
    return project.repository.blob(digest) if stored is None else stored


def _redescribed(project: Project, before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """The packaging files that differ, but only in how they describe the project."""
    found = set()
    for path, digest in after.items() - before.items():
        if path in before and basename(path) in PACKAGING_FILES:
            with suppress(ValueError):  # neither git nor the store has the earlier one
                old, new = (content_of(project, path, each) for each in (before[path], digest))
                if differs_only_in_description(basename(path), old, new):
                    found.add(path)
    return found


def revision_between(
    project: Project, before: Mapping[str, str], after: Mapping[str, str]
) -> Revision:
    known: dict[str, Outline] = {}
    old, new = Outlines(project, before, known), Outlines(project, after, known)
    changed = sorted({path for path, _ in before.items() ^ after.items()})
    return Revision(
        files={
            path: "added" if path not in before else "modified" if path in after else "removed"
            for path in changed
        },
        lasting_folders=frozenset(_folders(before) & _folders(after)),
        diffs={
            path: diff(old.get(path) or Outline(), new.get(path) or Outline())
            for path in changed
            if path.endswith(".py")
        },
        old=old,
        new=new,
        redescribed=frozenset(_redescribed(project, before, after)),
    )


def to_recount(project: Project, earlier: Evidence | None) -> set[str]:
    """The files in which coverage.py may now count other statements."""
    before = earlier.snapshot.files if earlier else {}
    changed = {path for path, _ in before.items() ^ project.files.items()}
    changed -= {p for p in _redescribed(project, before, project.files) if not p.endswith(".py")}
    if any(basename(path) in _COVERAGE_SETTINGS for path in changed):
        return {*before, *project.files}
    return changed


def countables(
    project: Project, earlier: Evidence | None, changed: Set[str]
) -> dict[str, Countable]:
    """Of the files on disk. It leaves the store alone, so that it can run in another thread."""
    recorded = earlier.snapshot.coverage if earlier else {}
    known = {path: each.countable for path, each in recorded.items() if path not in changed}
    paths = sorted(path for path in changed if path.endswith(".py") and path in project.files)
    return known | project.analyser.countables(
        project.root, paths, list(filter(is_test_code, paths))
    )


def _folders(files: Mapping[str, str]) -> set[str]:
    folders: set[str] = set()
    for path in files:
        while (path := dirname(path)) and path not in folders:
            folders.add(path)
    return folders
