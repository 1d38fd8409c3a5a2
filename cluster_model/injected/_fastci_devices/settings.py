"""What the cluster told this process."""

import os

from _fastci_devices import device_properties


def _read() -> dict[str, str]:
    # A test may have cleared `os.environ` before it imports torch.
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries} | dict(os.environ)


variables = _read()
parent = os.getppid()
HUB = variables["FASTCI_HUB"]
GPUS = int(variables["FASTCI_GPUS"])
SOURCE_ROOT = variables["FASTCI_SOURCE_ROOT"]
CACHE = variables["FASTCI_DEVICE_CACHE"]
REAL_GPUS_HIDDEN = "FASTCI_REAL_GPUS_HIDDEN" in variables
CHECKS_TRAINING = bool(GPUS) and "FASTCI_CHECK_TRAINING" in variables
EXECUTOR = variables.get("FASTCI_EXECUTOR", "")  # ForestColl's, if data moves along its trees
FOLDER = os.path.dirname(HUB)  # private, and removed with the cluster
NOTES = f"{FOLDER}/notes"  # small files that the processes and the hub leave for each other


def reread() -> None:
    global parent
    variables.clear()
    variables.update(os.environ)
    parent = os.getppid()


def gpu() -> device_properties.Model:
    return device_properties.MODELS[variables.get("FASTCI_GPU_MODEL", "a100")]


def session() -> str:
    return _latest("FASTCI_SESSION")


def meter() -> str:
    """The file that holds the `Meter` of `csrc/use.h`."""
    return _latest("FASTCI_METER")


def _latest(name: str) -> str:
    return os.environ.get(name, variables.get(name, ""))
