"""What the simulation needs of the machine that it runs on."""

import os
import sys
from pathlib import Path

DEVICES_PATH = Path(__file__).resolve().parents[1] / "injected"


class SimulationUnavailable(Exception):
    """GPUs cannot be simulated here. The message says what to do."""


def require_linux() -> None:
    if sys.platform != "linux":
        raise SimulationUnavailable(
            f"Simulated GPUs need Linux, and this is {sys.platform}. "
            "Use a Linux container, or pass --cluster off."
        )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastci").absolute()
