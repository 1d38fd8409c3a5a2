"""The environment variables that tests may depend on, and what they are set to."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from fastci_action.evidence import sealing
from fastci_action.evidence.model import Snapshot
from fastci_action.project.context import Project
from fastci_action.project.environment import project_environment
from fastci_action.select.environment import READ_UNSEEN
from fastci_action.select.model import PACKAGE, VARIABLE
from fastci_action.support.redaction import is_named_as_secret

_QUOTED_NAME = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["']""")
_QUOTED_PREFIX = re.compile(rb"""["']([A-Za-z][A-Za-z0-9_]*_)["']""")
_FIELD = re.compile(rb"^ +([A-Za-z]\w*) *:", re.MULTILINE)
_PLAIN_VALUE = re.compile(r"(\d{1,3}([,.]\d)*|true|false|yes|no|on|off|)", re.IGNORECASE)
_WORKFLOW = re.compile(r"\.(github/|gitlab-ci|circleci/).*\.ya?ml")


def named_in(sources: Iterable[bytes]) -> set[str]:
    """A name is often handed to a helper that reads it, so any string in capitals counts."""
    return {name.decode() for source in sources for name in _QUOTED_NAME.findall(source)}


def sought_by_scans(sources: Iterable[bytes], used: Iterable[str]) -> tuple[str, ...]:
    """Patterns for what code that goes through the whole environment may be looking for."""
    found = {"*_PROXY"}
    found.update(f"{each.removeprefix(PACKAGE)}_*" for each in used if each.startswith(PACKAGE))
    for source in sources:
        found.update(f"{prefix.decode()}*" for prefix in _QUOTED_PREFIX.findall(source))
        if b"BaseSettings" in source:  # pydantic fills each field from the variable of its name
            found.update(f"{field.decode()}*" for field in _FIELD.findall(source))
    return tuple(sorted({pattern.upper() for pattern in found}))


def read_in(used: Iterable[str]) -> set[str]:
    return {each.removeprefix(VARIABLE) for each in used if each.startswith(VARIABLE)} - {"*"}


class Variables:
    def __init__(self, project: Project) -> None:
        self._project, self._values = project, project_environment()

    def fingerprints(self, names: Iterable[str], scanned: Iterable[str]) -> dict[str, str]:
        """Empty for one that is not set."""
        return {name: self._fingerprint(name) for name in {*names, *self._matching(scanned)}}

    def compared_with(self, snapshot: Snapshot) -> dict[str, sealing.Comparison]:
        new = () if snapshot.is_of_format_1 else self._matching(snapshot.scanned)
        before = dict.fromkeys(new, "") | snapshot.variables
        return {name: self._compare(name, before[name]) for name in sorted(before)}

    def _compare(self, name: str, before: str) -> sealing.Comparison:
        if name not in self._values or not before:
            return "changed" if before or name in self._values else "same"
        if sealing.is_sealed(before):
            return sealing.compare(before, self._project.repository.vault.seal(self._value(name)))
        in_format_1 = _hash(self._values[name], size=3)
        return "same" if before in (_hash(self._value(name)), in_format_1) else "changed"

    def _matching(self, scanned: Iterable[str]) -> set[str]:
        return {name for name in self._values if READ_UNSEEN.fullmatch(name)}.union(
            name for each in scanned for name in self._values if fnmatchcase(name.upper(), each)
        )

    def _value(self, name: str) -> str:
        return self._values[name].replace(str(self._project.root), "<root>")

    def _fingerprint(self, name: str) -> str:
        if name not in self._values:
            return ""
        seal = self._project.repository.vault.seal
        return (_hash if self._is_public(name) else seal)(self._value(name))

    def _is_public(self, name: str) -> bool:
        """A flag, a library's setting, a list of paths, or what a workflow spells out."""
        value = self._values[name]
        if is_named_as_secret(name):
            return False
        return (
            bool(_PLAIN_VALUE.fullmatch(value))
            or bool(READ_UNSEEN.fullmatch(name) and name != "PYTEST_ADDOPTS")
            or all(map(os.path.exists, value.split(os.pathsep)))
            or name in ("TERM", "COLORTERM")
            or (name.endswith("PATH") and any(map(os.path.isdir, value.split(os.pathsep))))
            or any(name in text and value in text for text in self._workflows)
        )

    @cached_property
    def _workflows(self) -> list[str]:
        project = self._project
        paths = set(filter(_WORKFLOW.fullmatch, project.files)) - project.repository.uncommitted(
            project.files
        )
        files = filter(Path.is_file, (project.root / path for path in paths))
        return [file.read_text(errors="replace") for file in files]


def _hash(value: str, size: int = 8) -> str:
    return blake2b(ascii(value).encode(), digest_size=size).hexdigest()
