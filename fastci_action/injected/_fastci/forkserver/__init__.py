"""Starts a launcher's ranks as forks of a server that has already imported torch.

`client` takes over the launcher's calls, `pool` keeps its servers, and `server` is what they run.
What keeps state from the import of torch, as simulated GPUs do, adds its hooks to the lists here.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

after_fork: list[Callable[[], None]] = []  # the rank has its own variables and folder
after_torch_import: list[Callable[[], None]] = []  # its program has asked for torch
is_rank = False  # this process is such a fork


def install(_torch: object) -> None:
    from _fastci.forkserver import client

    client.install()


def before_tests() -> None:
    """pytest has collected. A forked rank replaces this, and may start again as a new process."""
