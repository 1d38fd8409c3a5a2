"""What FastCI has found out about the change since it started this pytest."""

from __future__ import annotations

import json
import os

from _fastci.runtime.real_os import content, real

_POLL_SECONDS = 0.005


def expects(what: str) -> bool:
    """`tests` or `no-tests`. Until it knows, neither."""
    return content(f"{os.environ['FASTCI_LOGS']}/expects-{what}") is not None


def await_leave() -> None:
    """Before any conftest is imported. If no test turns out to be needed, it is ended here."""
    while content(f"{os.environ['FASTCI_LOGS']}/held") is not None:
        real.sleep(_POLL_SECONDS)


def files_to_collect() -> list[str] | None:
    """Waits until the plan is made. None is for all."""
    while (text := content(f"{os.environ['FASTCI_LOGS']}/files.json")) is None:
        real.sleep(_POLL_SECONDS)
    files: list[str] | None = json.loads(text)
    return files
