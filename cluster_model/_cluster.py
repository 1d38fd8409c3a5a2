"""The cluster as its users see it: variables for the processes, then what happened."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from cluster_model._events import Event
from cluster_model._host import SimulationUnavailable, cache_folder, require_linux

STALL_TIMEOUT = 600.0  # seconds, as torch gives NCCL
_MOST_GPUS = 127  # torch keeps a device's index in a signed byte
_LONGEST_TEMPORARY_FOLDER = 80  # a socket's path holds 107 bytes


class Cluster:
    """Runs the hub while entered. Diagnoses point at source files under `root`.

    A world that has had an operation open and done nothing for `stall_timeout` seconds is ended.
    """

    folder: Path  # holds the socket and buffers, until it is left

    def __init__(
        self,
        gpus: int,
        root: Path,
        *,
        fork_ranks: bool = True,
        stall_timeout: float = STALL_TIMEOUT,
    ) -> None:
        require_linux()
        if not 1 <= gpus <= _MOST_GPUS:
            raise SimulationUnavailable(f"Cannot simulate {gpus} GPUs: ask for 1 to {_MOST_GPUS}.")
        self._gpus, self._stall_timeout = gpus, stall_timeout
        self._root = root.resolve()
        self.environment = {
            "FASTCI_GPUS": str(gpus),
            "FASTCI_SOURCE_ROOT": str(self._root),
            "FASTCI_DEVICE_CACHE": str(cache_folder()),
        }
        if fork_ranks:
            self.environment["FASTCI_FORK_RANKS"] = "1"
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            # Whoever asks for simulated GPUs in such a shell means to hide only the real ones.
            self.environment["FASTCI_REAL_GPUS_HIDDEN"] = "1"

    def __enter__(self) -> Cluster:
        from cluster_model._hub import Hub
        from cluster_model._server import Server
        from cluster_model._tools import install_tools

        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        with ExitStack() as stack:
            private = tempfile.TemporaryDirectory(
                prefix="fastci-", dir=None if short else "/tmp", ignore_cleanup_errors=True
            )
            folder = self.folder = Path(stack.enter_context(private))
            (folder / "notes").mkdir()
            address = self.environment["FASTCI_HUB"] = str(folder / "hub")
            self.environment |= install_tools(folder / "bin", self._gpus)
            self._hub = Hub(self._gpus, self._root)
            self._server = Server(address, self._hub, self._stall_timeout)
            stack.callback(self._server.close)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def events(self) -> list[Event]:
        """Everything so far, in order. Call it once the command has ended: it cuts off any rank."""
        self._server.drain()
        return self._hub.events()
