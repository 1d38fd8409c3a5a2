"""What this machine has to run tests on."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from glob import glob

_GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_gpus() -> bool:
    return any(map(glob, _GPU_DEVICES))


def real_gpus(environment: Mapping[str, str]) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed.replace(",", " ").split()
    program = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if not program:
        return []
    query = [program, "--query-gpu=uuid", "--format=csv,noheader"]
    done = subprocess.run(query, env=environment, capture_output=True, text=True)
    return [] if done.returncode else done.stdout.split()
