"""Starts ranks as forks of a process that has already made their imports.

`client` takes over the launcher's calls. For a script, `pool` keeps servers that have imported
torch, `lasting` those that many launchers share, and `server` is what they run. For pytest,
`pytest_ranks` starts a few, and each is several ranks for as long as it can: see `shared_start`.
What keeps state from the import of torch, as simulated GPUs do, adds its hooks to the lists here.
"""

from __future__ import annotations

import os
from os import getpid as _own_id

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

after_fork: list[Callable[[], None]] = []  # the rank has its own variables and folder
after_torch_import: list[Callable[[], None]] = []  # its program has asked for torch
before_splitting: list[Callable[[], None]] = []  # what each rank would otherwise do
after_cloning: list[Callable[[], None]] = []  # it goes on as the process that it was copied from
after_leading: list[Callable[[], None]] = []  # such a clone has a log of its own
own_descriptors: set[int] = set()  # sockets that a clone opens again for itself
is_rank = False  # this process is a fork of a server
split_ranks: Callable[[], object] = bool  # ends a shared start, if this is one


def take_for_parent(launcher: int) -> None:
    """In a rank that it could not adopt."""
    own, get_parent = os.getpid(), os.getppid
    os.getppid = lambda: launcher if _own_id() == own else get_parent()


def install(_torch: object) -> None:
    from _fastci.forkserver import client

    client.install()
