"""Analyses the source for a recording, on another core while the tests run."""

import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from posixpath import basename

import msgspec

from fastci_action.change.revision import Outlines, content_of, statements_of, to_recount
from fastci_action.evidence.model import Evidence
from fastci_action.project.context import Project
from fastci_action.select.modules import Modules
from fastci_action.source.outline import Outline
from fastci_action.source.packaging import PACKAGING_FILES
from fastci_action.source.statements import Statements

_SNIFFED_BYTES = 8000  # git calls a file binary if there is a NUL among these


class Sources(ExitStack):
    def __init__(self, project: Project, earlier: Evidence | None) -> None:
        super().__init__()
        self.began = time.time()
        self.earlier_inputs = (earlier and earlier.snapshot.inputs) or {}
        self.uncommitted = project.repository.uncommitted(project.files)
        # Read before the tests run, so that an edit made meanwhile shows as a change later.
        files = Outlines(project, project.files, {})
        self.python = {path: files.source(path) for path in files}
        self.packaging = {
            path: content_of(project, path, digest)
            for path, digest in project.files.items()
            if basename(path) in PACKAGING_FILES
        }
        others = (path for path in project.files if path not in self.python)
        self.binary = frozenset(path for path in others if _is_binary(project.root / path))
        known = project.store.outlined(project.outline_version)
        new = {
            project.files[p]: text
            for p, text in self.python.items()
            if project.files[p] not in known and p not in self.uncommitted
        }
        # Format 1 left out the modules of a package that acts without being imported.
        packages = earlier.snapshot.packages if earlier and self.earlier_inputs else {}
        installed = project.interpreter.packages.keys()

        worker = ThreadPoolExecutor(1)
        self.callback(worker.shutdown, wait=False, cancel_futures=True)
        self._statements = worker.submit(
            statements_of, project, earlier, to_recount(project, earlier)
        )
        self._new_packages = worker.submit(project.modules_of, installed - packages.keys())
        self._worker, self._analyser, self._new = worker, project.analyser, new
        self._project, self._files = project, project.files
        # A launcher's ranks leave no core idle, and most files are of no use to one suite.
        self._ahead = {} if project.suite.launcher else {e: self._outline(e) for e in new}
        self._old_packages = {each: packages[each] for each in installed & packages.keys()}

    @property
    def statements(self) -> Mapping[str, Statements]:
        return self._statements.result()

    def outlines(self, used: Collection[str]) -> Mapping[str, bytes]:
        """By content hash, those of committed files that the store lacks, if needed or ready.

        A plan needs those of the files that the suite uses, and of all that they may import.
        """
        self.get_ready(used)
        needed = {self._files[path] for path in used}
        begun = {d: each for d, each in self._ahead.items() if d in needed or not each.cancel()}
        ready = {digest: outline.result() for digest, outline in begun.items()}
        if ready and self._new.keys() - ready.keys():
            known = {d: msgspec.json.decode(each, type=Outline) for d, each in ready.items()}
            files = Outlines(self._project, self._files, known)
            Modules(files).loaded_with(used)
            ready |= {digest: each for digest, each in files.made.items() if digest in self._new}
        return ready

    def get_ready(self, paths: Iterable[str]) -> None:
        """Begins the outlines of these files."""
        digests = {self._files.get(path) for path in paths}
        due = (each for each in self._new if each in digests and each not in self._ahead)
        self._ahead |= {digest: self._outline(digest) for digest in due}

    def _outline(self, digest: str) -> Future[bytes]:
        return self._worker.submit(self._analyser.outline, self._new[digest])

    @property
    def packages(self) -> dict[str, tuple[str, ...]]:
        return self._old_packages | self._new_packages.result()


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"\0" in file.read(_SNIFFED_BYTES)
