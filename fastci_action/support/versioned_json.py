"""Reads the JSON that one command wrote for another, which may have come through an artifact."""

from pathlib import Path
from typing import TypeVar

import msgspec

from fastci_action.errors import UserError

LARGEST_FILE = 256 << 20
T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int | None = None


def read_stored(path: Path, kind: type[T], known_format: int, writer: str) -> T:
    """The format is read first, since another one's fields may not fit `kind`."""
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = msgspec.json.decode(text, type=_Versioned).format
        if found not in (None, known_format):
            raise UserError(f"{path} has format {found}, and this FastCI reads {known_format}")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not what `{writer}` writes: {error}") from error
