"""Runs a command with a CUDA build of torch on a driver whose kernels do nothing.

python benchmarks/cuda_checks/driver.py python ...

All that torch checks on the host before it launches a kernel then runs as on a real GPU. Values
are meaningless. It needs gcc, nm, a build for CUDA 13 and the headers of nvidia-cuda-crt.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

NVIDIAS = re.compile(r" U ((?:__)?(?:cuda|cu[A-Z]|nvrtc|cublas|cufft|cusolver|cusparse)\w+)")


def build(folder: Path) -> list[str]:
    torch = Path(find_spec("torch").origin).parent
    listed = subprocess.check_output(["nm", "-Du", *torch.glob("lib/*.so")], text=True)
    rest = folder / "rest.c"
    names = set(NVIDIAS.findall(listed))
    rest.write_text("".join(f"__attribute__((weak)) long {n}() {{ return 0; }}\n" for n in names))
    sources = [Path(__file__).with_suffix(".c"), rest, f"-I{torch.parent}/nvidia/cu13/include"]
    # torch opens these two by name. The first also takes the place of the libraries that it links.
    libraries = {"libcuda.so.1": [], "libnvrtc.so.13": ["-Wl,--default-symver"]}
    for name, flags in libraries.items():
        output = [f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(["gcc", "-w", "-shared", "-fPIC", *flags, *sources, *output], check=True)
    return [str(folder / name) for name in libraries]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "LD_PRELOAD": " ".join(build(Path(folder))),
            "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
            "TORCH_DISABLE_NATIVE_JIT": "1",  # Triton's kernels in place of some of ATen's
            "USE_PYTORCH_KERNEL_CACHE": "0",  # or empty kernels would be kept for real GPUs
        }
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
