"""Puts a simulated `nvidia-smi` and NVML where the project's processes look for the real ones."""

import os
import runpy
import shlex
import sys
from pathlib import Path

from cluster_model._host.platform import DEVICES_PATH, cache_folder

_RUN = (
    "import sys; sys.path.append(sys.argv[1]); from _fastci_devices.cuda.nvidia_smi import main; "
    "sys.exit(main(int(sys.argv[2]), sys.argv[3], sys.argv[4:]))"
)


def install_tools(folder: Path, gpus: int, model: str) -> dict[str, str]:
    """Returns the variables that lead to them."""
    command = shlex.join([sys.executable, "-ISBc", _RUN, str(DEVICES_PATH), str(gpus), model])
    folder.mkdir()
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "nvidia-smi").chmod(0o700)
    keys = runpy.run_path(str(DEVICES_PATH / "_fastci_devices/build/cache_key.py"))
    first = {"PATH": folder, "LD_LIBRARY_PATH": cache_folder() / keys["driver_folder_name"]()}
    gpu = runpy.run_path(str(DEVICES_PATH / "_fastci_devices/device_properties.py"))["MODELS"][
        model
    ]
    return {"FASTCI_NVML": "{} {} {} {}".format(*gpu.capability, gpu.memory, gpu.name)} | {
        name: os.pathsep.join(filter(None, (str(ours), os.environ.get(name))))
        for name, ours in first.items()
    }
