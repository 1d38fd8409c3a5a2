"""The cluster as its users see it: variables for the processes, then what happened."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from c4.recovery import Decision
from cluster_model._events import Event
from cluster_model._host.platform import SimulationUnavailable, cache_folder, require_linux
from cluster_model._libraries import declared_libraries

GPU_MODELS = "a100", "h100", "b200"
PYTEST_PLUGIN = "_fastci_devices.marker"  # for a pytest that runs on the cluster
STALL_TIMEOUT = 600.0  # seconds, as torch gives NCCL
_MOST_GPUS = 127  # torch keeps a device's index in a signed byte
_MOST_SPARES = 16
_LONGEST_TEMPORARY_FOLDER = 80  # a socket's path holds 107 bytes


class Cluster:
    """Runs the hub while entered. Diagnoses point at source files under `root`.

    A world that has had an operation open and done nothing for `stall_timeout` seconds is ended.
    `topology` is a preset or a file, and with `trees` data moves along ForestColl's trees on it.
    `inject` lists faults such as "kill:rank=1,step=5". `spares` are nodes for `recover` to use.
    `stand_ins` are the libraries that count as installed, by default those that `root` asks for.
    """

    folder: Path  # holds the socket and buffers, until it is left

    def __init__(
        self,
        gpus: int,
        root: Path,
        *,
        fork_ranks: bool = True,
        stall_timeout: float = STALL_TIMEOUT,
        topology: str | None = None,
        trees: bool = False,
        inject: Sequence[str] = (),
        spares: int = 0,
        check_training: bool = True,
        gpu_model: str = "a100",
        stand_ins: Sequence[str] | None = None,
    ) -> None:
        from cluster_model._hardware import Hardware

        require_linux()
        if not 1 <= gpus <= _MOST_GPUS:
            raise SimulationUnavailable(f"Cannot simulate {gpus} GPUs: ask for 1 to {_MOST_GPUS}.")
        if gpu_model not in GPU_MODELS:
            raise SimulationUnavailable(
                f"Cannot simulate the GPU {gpu_model!r}. There are: {', '.join(GPU_MODELS)}."
            )
        if not stall_timeout > 0:
            raise SimulationUnavailable(f"A stall cannot be ended after {stall_timeout:g} seconds.")
        if not 0 <= spares <= _MOST_SPARES:
            raise SimulationUnavailable(
                f"Cannot keep {spares} spares: ask for 0 to {_MOST_SPARES}."
            )
        try:
            self._hardware = Hardware(gpus, topology, spares)
        except ValueError as error:
            raise SimulationUnavailable(str(error)) from error
        self._gpus, self._stall_timeout, self._inject = gpus, stall_timeout, inject
        self._root = root.resolve()
        self.environment = {
            "FASTCI_GPUS": str(gpus),
            "FASTCI_GPU_MODEL": gpu_model,
            "FASTCI_SOURCE_ROOT": str(self._root),
            "FASTCI_DEVICE_CACHE": str(cache_folder()),
        }
        if stand_ins is None:  # a star offers the others to code that cannot do without them
            stand_ins = [*declared_libraries(self._root), "*"]
        self.environment["FASTCI_STAND_INS"] = ",".join(stand_ins)
        if check_training:
            self.environment["FASTCI_CHECK_TRAINING"] = "1"
        if fork_ranks:
            self.environment["FASTCI_FORK_RANKS"] = "1"
        if trees and (executor := find_spec("forestcoll.executor")):
            self.environment["FASTCI_EXECUTOR"] = str(executor.origin)
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            # Whoever asks for simulated GPUs in such a shell means to hide only the real ones.
            self.environment["FASTCI_REAL_GPUS_HIDDEN"] = "1"

    def __enter__(self) -> Cluster:
        from cluster_model._faults.injector import Injector
        from cluster_model._host.tools import install_tools
        from cluster_model._hub.hub import Hub
        from cluster_model._hub.server import Server

        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        with ExitStack() as stack:
            private = tempfile.TemporaryDirectory(
                prefix="fastci-", dir=None if short else "/tmp", ignore_cleanup_errors=True
            )
            folder = self.folder = Path(stack.enter_context(private))
            (folder / "notes").mkdir()
            address = self.environment["FASTCI_HUB"] = str(folder / "hub")
            self.environment |= install_tools(
                folder / "bin", self._gpus, self.environment["FASTCI_GPU_MODEL"]
            )
            self._injector = Injector(self._hardware, folder / "notes" / "armed")
            if self._inject and (problem := self._injector.arm_for_all(self._inject)):
                raise SimulationUnavailable(problem)
            self._hub = Hub(self._root, self._hardware, self._injector)
            self._server = Server(address, self._hub, self._stall_timeout)
            stack.callback(self._server.close)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def environment_without_gpus(self) -> dict[str, str]:
        """For a command that is to see the machine as it is. Its jobs on gloo are diagnosed."""
        names = (name for name in self.environment if name.startswith("FASTCI_"))
        return {name: self.environment[name] for name in names} | {"FASTCI_GPUS": "0"}

    def events(self) -> list[Event]:
        """Everything so far, in order. It cuts off any rank, so call it between commands."""
        self._server.drain()
        return self._hub.events()

    def end_jobs(self) -> None:
        """Before killing a command that is taken to hang: end its ranks, and keep their stacks.

        Each job that is still open then has a `hang` among the `events`.
        """
        self._server.end_jobs()

    def recover(self) -> Decision | None:
        """After a command has failed: put spares in the place of the nodes at fault, if that helps.

        None if there is no new diagnosis.
        """
        self._server.drain()
        return self._hub.recover()

    def misses(self) -> str | None:
        """Says which of the injected faults have not fired, if any."""
        return self._injector.misses()

    def tree_traffic(self) -> Mapping[tuple[int, ...], int]:
        """With `trees`, the bytes that moved from each rank to each other."""
        return self._hardware.tree_traffic
