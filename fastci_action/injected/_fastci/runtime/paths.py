"""Tells the project's files from all others."""

from __future__ import annotations

import os
import sys

from _fastci.runtime.real_os import content, real, resolved

# What these read is no input of a test: they find and load code, or print it in a traceback.
MACHINERY = {
    "_fastci",
    "_fastci_devices",
    "_pytest",
    "coverage",
    "execnet",
    "inspect",
    "linecache",
    "pluggy",
    "runpy",
    "site",
    "xdist",
    "zipimport",
}
_NO_FILES = ("/dev/", "/proc/", "/run/", "/sys/")


class ProjectPaths:
    def __init__(self, root: str, copies: dict[str, str]) -> None:
        self.root, self._copies = root, copies
        # Not from the package itself, which leads to pytest, and so would keep the project alive.
        own = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        libraries = {os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, own)}
        # An environment may lie within the project, but also the other way round.
        self._libraries = tuple(path + "/" for path in libraries if path.startswith(root + "/"))
        self._known: dict[str, str | None] = {}
        self._folders: dict[str, str] = {}
        ours = os.environ.get("FASTCI_PATH", own).split(os.pathsep)
        installed = {*libraries, *ours, os.path.dirname(os.__file__)} - {"/usr", "/usr/local"}
        self._not_inputs = (*_NO_FILES, *(f"{folder}/" for folder in installed))

    def relative(self, path: str) -> str | None:
        """The path within the repository, which is "" for its root."""
        if not path.startswith("/"):
            try:
                path = f"{real.getcwd()}/{path}"
            except FileNotFoundError:
                return None
        if path not in self._known:
            self._known[path] = self._locate(self._resolved(path))
        return self._known[path]

    def outside(self, path: str) -> str | None:
        """In full, for one that `relative` does not know, unless it is part of an installation."""
        try:
            path = os.path.normpath(path if path.startswith("/") else f"{real.getcwd()}/{path}")
        except FileNotFoundError:
            return None
        is_installed = f"{path}/".startswith(self._not_inputs) or "-packages/" in f"{path}/"
        return None if is_installed else path

    def _resolved(self, path: str) -> str:
        """An import opens thousands of installed files, in folders that stay as they are."""
        folder, _, name = path.rpartition("/")
        if "-packages/" not in path:
            return resolved(path)
        if folder not in self._folders:
            self._folders[folder] = resolved(folder)
        return resolved(name, within=self._folders[folder])

    def _locate(self, path: str) -> str | None:
        for copy, original in self._copies.items():
            if (path + "/").startswith(copy + "/"):
                return original + path[len(copy) :]
        if (path + "/").startswith(self.root + "/") and not path.startswith(self._libraries):
            return path[len(self.root) + 1 :]
        return None

    def is_stale_copy(self, filename: str, relative: str) -> bool:
        original = f"{self.root}/{relative}"
        if not self._copies or resolved(filename) == original:
            return False
        # The build may have made a file that the checkout lacks, as _version.py.
        return content(original) not in (None, content(filename))
