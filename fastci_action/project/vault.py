"""What evidence needs and the store must not hold. It is kept in git's own folder."""

import os
import secrets
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile

from fastci_action.evidence import sealing

_KEPT_SECONDS = 90 * 86_400


class Vault:
    """In a read-only clone it keeps nothing, and later comparisons select more tests."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def seal(self, value: str) -> str:
        return sealing.seal(self._key, value)

    def source(self, sealed: str) -> bytes | None:
        with suppress(OSError):
            return self._file_of(sealed).read_bytes()
        return None

    def keep(self, sources: dict[str, bytes]) -> None:
        """By sealed fingerprint. Those that no recording has kept for long are dropped."""
        with suppress(OSError):
            for sealed, source in sources.items():
                self._create(self._file_of(sealed), source)
                self._file_of(sealed).touch()
            for file in self._folder.glob("*.source"):
                if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    file.unlink()

    def _file_of(self, sealed: str) -> Path:
        return self._folder / f"{sealed.encode().hex()}.source"  # a store's text is no safe path

    @cached_property
    def _key(self) -> bytes:
        file, key = self._folder / "key", secrets.token_bytes(32)
        with suppress(OSError):
            self._create(file, key)
            key = file.read_bytes()
        return key

    def _create(self, file: Path, content: bytes) -> None:
        """Whole or not at all, and never over what another command has just made."""
        if not file.exists():
            self._folder.mkdir(exist_ok=True)
            with NamedTemporaryFile(dir=self._folder, buffering=0) as draft:
                draft.write(content)
                with suppress(FileExistsError):
                    os.link(draft.name, file)
