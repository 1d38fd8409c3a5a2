"""The GPU that is simulated, as torch, `nvidia-smi` and NVML all describe it."""

NAME = "Simulated A100-SXM4-80GB"
MEMORY = 80 << 30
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
