"""Gets an interpreter ready for simulated GPUs before any rank starts."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from cluster_model._cluster import Cluster
from cluster_model._host.platform import (
    DEVICES_PATH,
    SimulationUnavailable,
    cache_folder,
    require_linux,
)

# Our folder takes the place of the working directory, which might hold a `torch` of its own.
_RUN_MODULE = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from _fastci_devices.{} import main; main()"
)


def cache_entry(python: str, environment: Mapping[str, str]) -> tuple[Path, str]:
    """The folder that `prepare` fills, and a name that changes when its content must."""
    require_linux()
    return cache_folder(), _run(python, "build.cache_key", environment)


def is_prepared(python: str, environment: Mapping[str, str]) -> bool:
    """Then `prepare` has nothing to do."""
    try:
        return _mark_of_passing(python, environment).exists()
    except SimulationUnavailable:
        return False


def _mark_of_passing(python: str, environment: Mapping[str, str]) -> Path:
    folder, name = cache_entry(python, environment)
    return folder / f"{name}.passed"


def prepare(python: str, environment: Mapping[str, str]) -> None:
    """Compile the devices for the torch of `python` and test them, unless that is in the cache."""
    passed = _mark_of_passing(python, environment)
    if passed.exists():
        return
    with Cluster(2, DEVICES_PATH) as cluster:
        own = {**environment, **cluster.environment, "CUDA_VISIBLE_DEVICES": "0,1"}
        own["PATH"] = environment.get("PATH", os.defpath)  # the caller's, for the compiler
        _run(python, "selftest", own)
    passed.touch()


def _run(python: str, module: str, environment: Mapping[str, str]) -> str:
    command = [python, "-c", _RUN_MODULE.format(module), str(DEVICES_PATH)]
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise SimulationUnavailable(
            f"Cannot run {python}: {error.strerror}. Name the project's interpreter with --python."
        ) from error
    answer = done.stdout.rpartition("fastci: ")[2].strip() if "fastci: " in done.stdout else ""
    if done.returncode == 0:
        return answer
    raise SimulationUnavailable(answer or _unexplained(python, done))


def _unexplained(python: str, done: subprocess.CompletedProcess[str]) -> str:
    last_lines = "\n".join(done.stderr.splitlines()[-10:])
    return (
        f"The torch of {Path(python)} fails the self-test of simulated GPUs (exit status "
        f"{done.returncode}). Use torch 2.7 to 2.14, or pass --cluster off.\n"
        f"{last_lines}"
    ).strip()
