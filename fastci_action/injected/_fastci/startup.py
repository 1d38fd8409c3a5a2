"""What happens as a process of the project starts. Keep it light: every child pays for it."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

from _fastci import forkserver
from _fastci.runtime import child_env, gloo_devices, quick_exit
from _fastci.runtime.import_hooks import after_import, around_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType


def start() -> None:
    descriptor = os.environ.pop("FASTCI_SHARED_START", "")
    if parent := os.environ.pop("FASTCI_PARENT", ""):
        forkserver.take_for_parent(int(parent))
    is_torchrun = os.path.basename(sys.argv[0]) == "torchrun"
    child_env.keep_variables()
    if "FASTCI_HASTEN" in os.environ:
        quick_exit.install()
        after_import("torch.distributed.distributed_c10d", gloo_devices.share)
        if is_torchrun:
            after_import("torch.distributed.run", quick_exit.end_torchrun_so)
    if "FASTCI_HUB" in os.environ:
        _simulate_gpus()
    if "FASTCI_FORK_RANKS" in os.environ or os.environ.get("FASTCI_LAUNCHER") == "parent":
        after_import("torch", forkserver.install)
    if "FASTCI_LOGS" in os.environ:
        _start_recording()
    if descriptor:
        from _fastci.forkserver import shared_start

        shared_start.start(int(descriptor))
    _run_hidden_sitecustomize()
    if is_torchrun and "FASTCI_STARTS" in os.environ and os.environ["FASTCI_LAUNCHER"] == "parent":
        from _fastci.forkserver import pytest_ranks

        pytest_ranks.start_early()


def _simulate_gpus() -> None:
    import _fastci_devices

    def around_torch(execute: Callable[[ModuleType], None], torch: ModuleType) -> None:
        _fastci_devices.before_torch()
        execute(torch)

    around_import("torch", around_torch)
    after_import("torch", lambda _: _fastci_devices.install())
    _fastci_devices.watch_imports(after_import)
    forkserver.after_fork.append(_fastci_devices.reread_settings)
    forkserver.after_cloning.append(_fastci_devices.forget_fork)
    forkserver.after_torch_import.append(_fastci_devices.import_torch_again)


def _start_recording() -> None:
    from _fastci.runtime import gc_tuning
    from _fastci.trace import accesses, inspection, real_gpus, recorder, tracing, writes

    current = recorder.current = recorder.Recorder(os.environ)
    if os.environ["FASTCI_TRACING"] != "nothing":
        tracing.start(current)
        writes.start(current)
        if current.workload.sizes:
            tracing.watch_values(current, is_on=True)
        if not current.is_for_coverage:
            accesses.start(current)
        inspection.start(current)
    if "FASTCI_HASTEN" in os.environ:
        gc_tuning.start()
    if "FASTCI_HUB" not in os.environ:
        real_gpus.start(current)


def _run_hidden_sitecustomize() -> None:
    """Python loads only the first `sitecustomize`, and the project may rely on its own."""
    others = [
        folder for folder in sys.path if not os.path.isdir(os.path.join(folder, __package__ or ""))
    ]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
