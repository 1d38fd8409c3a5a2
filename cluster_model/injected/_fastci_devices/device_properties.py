"""The GPUs that can be simulated, as torch, `nvidia-smi` and NVML all describe them."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    shared_memory: int  # of a multiprocessor, of which a block can have all but 1 KiB
    l2_cache: int
    nvlinks: int


MODELS = {
    "a100": Model("Simulated A100-SXM4-80GB", (8, 0), 80 << 30, 108, 164 << 10, 40 << 20, 12),
    "h100": Model("Simulated H100 80GB HBM3", (9, 0), 80 << 30, 132, 228 << 10, 50 << 20, 18),
    "b200": Model("Simulated B200", (10, 0), 180 << 30, 148, 228 << 10, 126 << 20, 18),
}
CUDA_VERSION = "13.0"
CUDNN_VERSION = 91300
DRIVER_VERSION = "580.95.05"
UUID_FORMAT = "GPU-%08x-0000-4000-8000-000000000000"
BUS_FORMAT = "00000000:%02X:00.0"


def uuid_of(index: int) -> str:
    return UUID_FORMAT % index


def index_of(name: str, gpus: int) -> int:
    """Of the GPU with this index or start of a UUID. -1 if there is not exactly one."""
    if name.isdecimal():
        return int(name) if int(name) < gpus else -1
    found = [index for index in range(gpus) if uuid_of(index).startswith(name)]
    return found[0] if len(found) == 1 and name.startswith("GPU-") else -1
