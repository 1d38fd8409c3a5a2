"""Fingerprints of what may be secret. Forks can read the store, and a plain hash confirms a guess.

A sealed fingerprint is `KEY:HASH`, where the hash is keyed and the key stays in the clone that
made it. Anywhere else it says only that there was a value.
"""

from collections.abc import Container
from hashlib import blake2b
from typing import Literal

from msgspec.structs import replace

from fastci_action.evidence.model import Snapshot, Suite
from fastci_action.support.redaction import masked_arguments

Comparison = Literal["same", "changed", "unknown"]
UNKNOWN = "lost:"  # sealed by a key that nobody has


def seal(key: bytes, value: str) -> str:
    keyed = blake2b(ascii(value).encode(), key=key, digest_size=16)
    return f"{blake2b(key, digest_size=4).hexdigest()}:{keyed.hexdigest()}"


def is_sealed(fingerprint: str) -> bool:
    return ":" in fingerprint


def compare(before: str, now: str) -> Comparison:
    if is_sealed(before) and is_sealed(now):
        is_same_key = before != UNKNOWN and before.partition(":")[0] == now.partition(":")[0]
        if not is_same_key:
            return "unknown"
    # After an @ comes what only spares reading a large file again.
    return "same" if before.partition("@")[0] == now.partition("@")[0] else "changed"


def as_stored(suite: Suite) -> Suite:
    """With no secret among its arguments."""
    arguments, launcher = map(masked_arguments, (suite.pytest_args, suite.launcher))
    return replace(suite, pytest_args=arguments, launcher=launcher)


def scrubbed(snapshot: Snapshot, committed: Container[str]) -> Snapshot:
    """Of format 1, which had a plain hash of each variable and of each uncommitted file."""
    return replace(
        snapshot,
        variables={name: value and UNKNOWN for name, value in snapshot.variables.items()},
        files={path: h if h in committed else UNKNOWN for path, h in snapshot.files.items()},
    )
