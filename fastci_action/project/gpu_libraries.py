"""Which libraries with GPU kernels a project uses, and what becomes of each on simulated GPUs."""

import re
from collections.abc import Iterator

import cluster_model
from fastci_action.project.context import Project

_IN_TRITON = ("triton", "liger_kernel", "fla", "torchao")
_UNCOVERED = (
    *("bitsandbytes", "causal_conv1d", "cupy", "cutlass", "deep_ep", "deep_gemm", "flashinfer"),
    *("flash_attn_interface", "grouped_gemm", "mamba_ssm", "tensorrt", "vllm", "xformers"),
)
_STOOD_IN_FOR = {name.replace("-", "_"): name for name in cluster_model.STAND_INS}
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)


def gpu_libraries(project: Project) -> Iterator[tuple[str, bool, str]]:
    """Each with whether it is covered, and how."""
    files = (project.root / path for path in project.files if path.endswith(".py"))
    texts = (file.read_bytes() for file in files if file.is_file())
    imported = {name.decode() for text in texts for name in _IMPORT.findall(text)}
    chosen = project.settings.stand_ins
    asked = cluster_model.declared_libraries(project.root) if chosen is None else chosen
    for module, name in _STOOD_IN_FOR.items():
        if name in asked:
            yield name, True, "a stand-in takes its place"
        elif module in imported and chosen is None:
            how = (
                "a stand-in takes its place, but not behind a `try`: list it in stand-ins for that"
            )
            yield name, True, how
        elif module in imported:
            yield name, False, "stand-ins does not list it, so tests that use it need a real GPU"
    packages = {name.rpartition("-")[0].lower() for name in project.interpreter.packages}
    for module in filter(imported.__contains__, _IN_TRITON):
        if missing := " and ".join(each for each in ("triton", "numpy") if each not in packages):
            yield module, False, f"install {missing}, and its Triton kernels run"
        else:
            yield module, True, "its Triton kernels run through the interpreter"
    if "deepspeed" in imported:
        yield "deepspeed", True, "stand-ins take the place of its kernels for Adam, Lamb and Lion"
    for module in filter(imported.__contains__, _UNCOVERED):
        yield module, False, "not covered: tests that use its kernels need a real GPU"
