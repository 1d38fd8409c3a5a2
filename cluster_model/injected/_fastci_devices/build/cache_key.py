"""Names what is cached for this interpreter, without importing torch."""

import hashlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
_PACKAGE = SOURCES.parents[1]


def library_name(torch_folder: str) -> str:
    """A binary must never meet another torch: it would load, although virtual tables have moved."""
    digest = _digest([Path(torch_folder, "version.py"), *sorted(SOURCES.iterdir())])
    return f"devices-{os.uname().machine}-{digest}"


def driver_folder_name() -> str:
    """It holds what stands in for NVIDIA's libraries, whatever the torch."""
    sources = [_PACKAGE / "device_properties.py", SOURCES / "nvml.cpp", SOURCES / "launches.cpp"]
    return f"driver-{os.uname().machine}-{_digest(sources)}"


def main() -> None:
    """Print a name that changes with everything that the self-test depends on."""
    spec = find_spec("torch")
    if not spec or not spec.origin:
        print(f"fastci: {sys.executable} has no torch. Install it there, or pass --cluster off.")
        sys.exit(1)
    library = library_name(os.path.dirname(spec.origin))
    modules = _digest(sorted(_PACKAGE.rglob("*.py")))
    print(f"fastci: {library}-{sys.implementation.cache_tag}-{modules}")


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
