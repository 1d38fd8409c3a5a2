"""Compiles `csrc`, the devices against the torch of this interpreter, on first use."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from _fastci_devices import device_properties, settings, torch_private
from _fastci_devices.build import cache_key, launches


class CannotCompile(RuntimeError):
    """The message says what to do."""


class SourceRejected(Exception):
    """The message is the compiler's."""


def library_path() -> Path:
    folder = os.path.dirname(torch.__file__)
    return _built_from_csrc(
        Path(settings.CACHE, f"{cache_key.library_name(folder)}.so"),
        *torch_private.compiler_flags(),
        *[f"-I{folder}/include", f"{cache_key.SOURCES}/library.cpp"],
        *[f"-L{folder}/lib", "-lc10", "-ltorch_cpu"],
    )


def build_driver() -> None:
    texts = ("DRIVER_VERSION", "UUID_FORMAT", "BUS_FORMAT")
    major, minor = map(int, device_properties.CUDA_VERSION.split("."))
    _built_from_csrc(
        Path(settings.CACHE, cache_key.driver_folder_name(), "libnvidia-ml.so.1"),
        *(f'-D{name}="{getattr(device_properties, name)}"' for name in texts),
        f"-DCUDA_VERSION={major * 1000 + minor * 10}",
        f"{cache_key.SOURCES}/nvml.cpp",
    )
    _built_from_csrc(launches.library_path(), "-nostdlib", f"{cache_key.SOURCES}/launches.cpp")


def kernel_path(source: str) -> Path:
    """A library made from a project's own C++."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    path = Path(settings.CACHE, f"kernels-{os.uname().machine}", f"{digest}.so")
    return _built(path, "-fwrapv", "-Wl,-z,defs,-Bsymbolic", "-xc++", "-", source=source)


def _built_from_csrc(path: Path, *arguments: str) -> Path:
    try:
        return _built(path, *arguments)
    except SourceRejected as error:
        raise CannotCompile(
            f"{_find_compiler()[0]} cannot compile simulated GPUs for torch {torch.__version__}. "
            "Use torch 2.7 to 2.14 and a C++20 compiler (g++ 11 or later), or pass --cluster off."
            f"\n{error}"
        ) from None


def _built(path: Path, *arguments: str, source: str = "") -> Path:
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # ranks arrive together, and one compiles
            if not path.exists():
                _compile(*arguments, "-o", str(path.with_suffix(".tmp")), source=source)
                path.with_suffix(".tmp").rename(path)
    except OSError as error:
        raise CannotCompile(
            f"Cannot build simulated GPUs in {path.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return path


def _compile(*arguments: str, source: str) -> None:
    command = [
        *_find_compiler(),
        *["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-s", "-fvisibility-inlines-hidden"],
        *arguments,
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise SourceRejected("\n".join(errors[:5]))


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise CannotCompile(
        f"Simulated GPUs need a C++20 compiler, and {command[0] if chosen else 'g++'} is not on "
        "PATH. Install one (apt-get install g++) or name one in CXX, or pass --cluster off."
    )
