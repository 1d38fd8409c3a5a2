"""What tests read and git does not list: ignored files, outside ones, and unregistered packages."""

import os
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from fastci_action.change.revision import folders_of
from fastci_action.evidence import sealing
from fastci_action.evidence.model import WRITTEN, Use
from fastci_action.project.context import Project
from fastci_action.select.model import PACKAGE

_ABSENT, _PRESENT, _LISTING, _LARGE = "absent", "present", "listing ", "large "
_NO_INPUT = re.compile(
    r"(^|/)(__pycache__|\.\w*cache|\.git|\.hypothesis|\.nv|\.triton|torchinductor_[^/]*"
    r"|\.coverage(\.[^/]*)?|[^/]*\.egg-info)(/|$)"
)
_SYSTEM = ("/usr/", "/lib", "/bin/", "/sbin/")
# Nobody guesses the whole of a larger file, so it can be compared without the clone's key.
_LARGEST_SECRET = 1 << 20


class Inputs:
    def __init__(self, project: Project) -> None:
        self._project = project
        store = project.store.file.parent
        own = os.path.relpath(store, project.root) if store.is_relative_to(project.root) else store
        whole = (path for path in project.files if path.endswith("/"))  # submodules and links
        sites = (f"{folder}/" for folder in project.interpreter.sites)
        self._compared_otherwise = (f"{own}/", *whole, *sites)

    def fingerprints(
        self,
        uses: Mapping[str, Sequence[Use]],
        registered: Container[str],
        earlier: Mapping[str, str],
        since: float,
    ) -> dict[str, str]:
        """What has changed `since` the tests began is their output, and is marked as written."""
        written = {path for path, each in earlier.items() if each == WRITTEN and path in uses}
        found = {}
        for path in uses:
            if path.startswith(PACKAGE) and path.removeprefix(PACKAGE) not in registered:
                found[path] = self._of_package(path)
            hows = {use.how for use in uses[path]}
            if hows == {"wrote"} or not self._is_input(path) or self._is_temporary(path, since):
                continue
            file = self._project.root / path
            if os.path.isdir(file) and "listed" in hows:
                inside = self._unlisted_in(path)
                written.update(
                    each
                    for each in inside
                    if earlier.get(each) == WRITTEN or self._is_newer(each, since)
                )
                found[path] = self._of_folder(path, written)
            elif path not in self._folders:
                written.update([path] * ("wrote" in hows or self._is_newer(path, since)))
                found[path] = WRITTEN if path in written else self._of_file(path)
        return found | dict.fromkeys(written - self._folders - found.keys(), WRITTEN)

    def compared_with(self, recorded: Mapping[str, str]) -> dict[str, sealing.Comparison]:
        written = {path for path, each in recorded.items() if each == WRITTEN}
        found = {}
        for path, before in recorded.items():
            if path.startswith(PACKAGE):
                found[path] = sealing.compare(before, self._of_package(path))
            elif before.startswith(_LISTING):
                found[path] = sealing.compare(before, self._of_folder(path, written))
            elif path not in written and self._is_input(path) and path not in self._folders:
                found[path] = sealing.compare(before, self._of_file(path, before))
        return found

    def _is_input(self, path: str) -> bool:
        is_known = path in self._project.files or f"{path}/".startswith(self._compared_otherwise)
        return not (is_known or path.startswith("<") or _NO_INPUT.search(path))

    def _is_temporary(self, path: str, since: float) -> bool:
        if not f"{path}/".startswith(f"{tempfile.gettempdir()}/"):
            return False
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        return self._is_newer(path, since)

    def _is_newer(self, path: str, since: float) -> bool:
        try:
            return (self._project.root / path).lstat().st_ctime >= since
        except OSError:
            return False

    def _of_file(self, path: str, before: str = "") -> str:
        file = self._project.root / path
        try:
            status = file.stat()
        except OSError:
            return _ABSENT
        if not stat.S_ISREG(status.st_mode) or not os.access(file, os.R_OK):
            return _PRESENT
        # An extension is built anew on each machine, and a change to its source is seen.
        if status.st_size > _LARGEST_SECRET and not path.endswith(".so"):
            stamp = f"@{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            return before if before.endswith(stamp) else f"{_LARGE}{_digest(file)}{stamp}"
        is_public = path.startswith(_SYSTEM) and status.st_uid == 0 and "/src/" not in path
        return _digest(file) if is_public else self._project.repository.vault.seal(_digest(file))

    def _of_folder(self, path: str, written: Container[str]) -> str:
        names = sorted(each for each in self._unlisted_in(path) if each not in written)
        return _LISTING + blake2b(ascii(names).encode(), digest_size=8).hexdigest()

    def _unlisted_in(self, folder: str) -> list[str]:
        try:
            paths = [os.path.join(folder, n) for n in os.listdir(self._project.root / folder)]
        except OSError:
            return []
        return [path for path in paths if self._is_input(path) and path not in self._folders]

    def _of_package(self, key: str) -> str:
        digest = blake2b(digest_size=8)
        for top in self._installed[key.removeprefix(PACKAGE)]:
            for file in _files_below(top):
                size = file.stat().st_size
                content = size if size > _LARGEST_SECRET else _digest(file)
                digest.update(ascii((str(file.relative_to(top.parent)), content)).encode())
        return digest.hexdigest()

    @cached_property
    def _installed(self) -> dict[str, list[Path]]:
        entries = defaultdict(list)
        for site in self._project.interpreter.sites:
            for entry in sorted(Path(site).iterdir()):
                entries[entry.name.partition(".")[0]].append(entry)
        return entries

    @cached_property
    def _folders(self) -> set[str]:
        return {"", *folders_of(self._project.files)}


def _files_below(top: Path) -> Iterator[Path]:
    for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
        if file.is_file() and "__pycache__" not in file.parts:
            yield file


def _digest(file: Path) -> str:
    digest = blake2b(digest_size=16)
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
