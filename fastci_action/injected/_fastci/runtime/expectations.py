"""What FastCI has found out about the change since it started this pytest."""

import os

from _fastci.runtime.real_os import content


def expects(what: str) -> bool:
    """`tests` or `no-tests`. Until it knows, neither."""
    return content(f"{os.environ['FASTCI_LOGS']}/expects-{what}") is not None
