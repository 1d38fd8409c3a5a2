"""Reads two versions of the project, the recorded one and another, into a `Revision`."""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from posixpath import basename, dirname

import msgspec

from fastci_action.evidence import sealing
from fastci_action.evidence.model import Evidence
from fastci_action.project.context import Project
from fastci_action.project.interpreter import Interpreter
from fastci_action.select import Revision
from fastci_action.source.diff import diff, reworded
from fastci_action.source.outline import Outline
from fastci_action.source.packaging import PACKAGING_FILES, differs_only_in_description
from fastci_action.source.roles import is_test_code
from fastci_action.source.statements import Statements

_LARGEST_CONFIGURATION = 1 << 25
_TELLS_BINARY = 8000  # bytes with no NUL are text, as for git
_COVERAGE_SETTINGS = {".coveragerc", ".coveragerc.toml", "pyproject.toml", "setup.cfg", "tox.ini"}


class Outlines(Mapping[str, Outline]):
    """Of the Python files among `files`, a table from path to content hash."""

    def __init__(
        self, project: Project, files: Mapping[str, str], known: dict[str, Outline]
    ) -> None:
        self._project, self._known = project, known
        self.made: dict[str, bytes] = {}  # by content hash, those that the store lacked
        self._hashes = {path: digest for path, digest in files.items() if path.endswith(".py")}

    def __getitem__(self, path: str) -> Outline:
        digest = self._hashes[path]
        if digest not in self._known:
            project = self._project
            if not (encoded := project.store.outline(digest, project.outline_version)):
                try:
                    source = self.source(path)
                except ValueError:
                    return Outline(error="the recorded version is uncommitted, in another clone")
                encoded = self.made[digest] = project.analyser.outline(source)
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
    """Raises ValueError if it is nowhere to be had."""
    if project.files.get(path) == digest:
        file = project.root / path
        return file.read_bytes() if file.is_file() else b""  # a sparse checkout may lack it
    if sealing.is_sealed(digest):
        if (kept := project.repository.vault.source(digest)) is None:
            raise ValueError(f"this clone lacks the recorded {path}")
        return kept
    stored = project.store.source(digest)
    return project.repository.blob(digest) if stored is None else stored


def unsealed(project: Project, evidence: Evidence) -> tuple[dict[str, str], set[str]]:
    """The recorded files, and those of them that can only be presumed to be as they are on disk.

    Such a file is uncommitted in two clones, as is one that each CI job generates.
    """
    files, presumed = dict(evidence.snapshot.files), set()
    sealed = [path for path, digest in files.items() if sealing.is_sealed(digest)]
    uncommitted = project.repository.uncommitted(project.files) if sealed else set()
    for path in sealed:
        now = project.files.get(path)
        found = sealing.compare(files[path], project.repository.vault.seal(now or ""))
        if now and found == "same":
            files[path] = now
        elif now and found == "unknown" and path in uncommitted:
            files[path] = now
            presumed.add(path)
        elif not now and found == "unknown" and not evidence.uses[path]:
            del files[path]
    return files, presumed


def _redescribed(project: Project, before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """The packaging files that differ, but only in how they describe the project."""
    found = set()
    for path, digest in after.items() - before.items():
        if path in before and basename(path) in PACKAGING_FILES:
            with suppress(ValueError):
                old, new = (content_of(project, path, each) for each in (before[path], digest))
                if differs_only_in_description(basename(path), old, new):
                    found.add(path)
    return found


def revision_between(
    project: Project, evidence: Evidence, before: Mapping[str, str], after: Mapping[str, str]
) -> Revision:
    def is_of_other_tests(path: str) -> bool:
        return path in before and path in after and is_test_code(path) and evidence.is_unused(path)

    known: dict[str, Outline] = {}
    old, new = Outlines(project, before, known), Outlines(project, after, known)
    changed = sorted({path for path, _ in before.items() ^ after.items()})
    return Revision(
        files={
            path: "added" if path not in before else "modified" if path in after else "removed"
            for path in changed
        },
        lasting_folders=frozenset(folders_of(before) & folders_of(after)),
        diffs={
            path: diff(old.get(path) or Outline(), new.get(path) or Outline())
            for path in changed
            if path.endswith(".py") and not is_of_other_tests(path)
        },
        old=old,
        new=new,
        redescribed=frozenset(_redescribed(project, before, after)),
        read_text=lambda path: _text_of(project.root / path),
        reworded_lines=lambda path: reworded(old.source(path), new.source(path)),
        is_library_module=cache(partial(_is_library_module, project.interpreter)),
    )


def _text_of(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_CONFIGURATION:
            with file.open("rb") as data:
                start = data.read(_TELLS_BINARY)
                return "" if b"\0" in start else (start + data.read()).decode(errors="replace")
    return ""


def _is_library_module(interpreter: Interpreter, name: tuple[str, ...]) -> bool:
    for folder in interpreter.search_path:
        if _holds_module(Path(folder), name[0]):
            return _holds_module(Path(folder, *name[:-1]), name[-1])
    # An editable installation may be found by a hook, and then nothing is known of its parts.
    return any(each.lower().startswith(f"{name[0].lower()}-") for each in interpreter.packages)


def _holds_module(folder: Path, name: str) -> bool:
    files = (folder / f"{name}.py", *folder.glob(f"{name}.*so"))
    return (folder / name).is_dir() or any(map(Path.is_file, files))


def to_recount(project: Project, earlier: Evidence | None) -> set[str]:
    """The files in which coverage.py may now count other statements."""
    before = earlier.snapshot.files if earlier else {}
    changed = {path for path, _ in before.items() ^ project.files.items()}
    changed -= {p for p in _redescribed(project, before, project.files) if not p.endswith(".py")}
    if any(basename(path) in _COVERAGE_SETTINGS for path in changed):
        return {*before, *project.files}
    return changed


def statements_of(
    project: Project, earlier: Evidence | None, changed: Set[str]
) -> dict[str, Statements]:
    """Of the files on disk. It leaves the store alone, so that it can run in another thread."""
    recorded = earlier.snapshot.coverage if earlier else {}
    known = {path: each.statements for path, each in recorded.items() if path not in changed}
    paths = sorted(path for path in changed if path.endswith(".py") and path in project.files)
    return known | project.analyser.statements_of(
        project.root, paths, list(filter(is_test_code, paths))
    )


def folders_of(files: Mapping[str, str]) -> set[str]:
    folders: set[str] = set()
    for path in files:
        while (path := dirname(path)) and path not in folders:
            folders.add(path)
    return folders
