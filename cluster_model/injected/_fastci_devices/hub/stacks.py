"""Tells the project's code from its libraries. The hub loads this file too, by its path."""

import functools
import os
import re
from collections.abc import Iterable

PACKAGE = os.path.dirname(os.path.dirname(__file__))
_CONNECTION = os.path.join(os.path.dirname(__file__), "connection.py")
_DEEPEST = 30
_LIBRARY_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages|lib/python[\d.]+)/")


class Sources:
    def __init__(self, root: str, foreign: Iterable[str]) -> None:
        """`foreign` names the project's environment and FastCI, which may lie under `root`."""
        self._root = root
        self._foreign = [each for each in map(os.path.realpath, foreign) if not _under(root, each)]
        self.project_path = functools.cache(self._project_path)

    def stack(self, frames: Iterable[tuple[str, int, str]]) -> list[str]:
        """The project's frames, and those below the innermost that are not torch's own.

        `frames` starts from the inside.
        """
        lines: list[str] = []
        is_in_project = False
        for filename, line, function in frames:
            if path := self.project_path(filename):
                if not is_in_project:
                    lines = [each for each in lines if not each.startswith("torch/")]
                is_in_project = True
            elif filename == _CONNECTION and not is_in_project:
                lines.clear()  # how it waits for the hub is of no interest
                continue
            elif is_in_project or filename.startswith(PACKAGE):
                continue
            lines.append(f"{path or _LIBRARY_FOLDER.sub('', filename, 1)}:{line} in {function}")
        return lines[:_DEEPEST][::-1]

    def _project_path(self, filename: str) -> str | None:
        path = os.path.realpath(filename)
        if filename.startswith("<") or not _under(path, self._root):
            return None
        if any(_under(path, folder) for folder in self._foreign):
            return None
        relative = os.path.relpath(path, self._root)
        is_installed = {"site-packages", "dist-packages"} & set(relative.split(os.sep))
        return None if is_installed else relative


def _under(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder
