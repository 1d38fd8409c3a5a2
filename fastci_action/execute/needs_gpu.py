"""Tells from a test's own words whether it wanted more than a simulated GPU."""

import re

from fastci_action.execute.tracebacks import first_line, is_of_a_child, is_relayed, last_raised

_LIBRARY = (
    r"(?:triton|transformer.?engine|apex|amp_C|flash.?att(?:n|ention)|flashinfer|xformers|cupy"
    r"|bitsandbytes|deep.?ep|deep.?gemm|grouped.?gemm|cutlass|mamba.?ssm|causal.?conv1d|nvshmem"
    r"|tensorrt|vllm)"
)
_STOOD_IN_FOR = r"(?:transformer_engine|apex|amp_C|flash_attn)"
_FEATURES = r"cuda.?graphs?|cudnn|nvcc|fp8|nvfp4|compute capability|hopper|blackwell|h100|sm.?\d\d+"
_SKIP = re.compile(rf"\b(?:{_LIBRARY}|{_FEATURES})(?![a-z])|(?-i:\bTE\b)", re.IGNORECASE)
_LIMIT = re.compile(
    r"(?!assert |AssertionError: assert ).*(?:This needs a real GPU|CUDA driver version is insuff"
    r"|Found no NVIDIA driver|no CUDA-capable device|libcuda\.so|\b0 active drivers|CUDA_HOME)"
)
_MISSING_LIBRARY = re.compile(
    rf"ModuleNotFoundError: No module named '(?:{_LIBRARY}'|{_STOOD_IN_FOR}[._])"
    rf"|ImportError: cannot import name '\w+' from '{_STOOD_IN_FOR}\b"
    rf"|AttributeError: module '{_STOOD_IN_FOR}[\w.]*' has no attribute"
    rf"|(?:Import|Runtime|Assertion|Value)Error: (?!assert ).*"
    rf"(?:\b{_LIBRARY}\W+(?:is )?(?:not (?:installed|available|found)|required)"
    rf"|(?:install|requires) {_LIBRARY}\b)",
    re.IGNORECASE,
)
_NO_GPU = re.compile(
    r"not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs|no GPUs found|have NCCL built in"
    r"|_cuda_setDevice|CUDA driver version is insufficient"
)
_RAISED_IN_COLLECTION = re.compile(r"^E +([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)


def skips_for_gpu_library(reason: str) -> bool:
    return bool(_SKIP.search(reason))


def is_past_simulation(message: str, output: str) -> bool:
    """By the last exception alone: a fault in a fallback comes after the ImportError."""
    if not is_of_a_child(message):
        raised = first_line(message)
    elif is_relayed(message):
        raised = last_raised(message)
    else:  # In what a child printed, a missing library may only have been logged.
        return _is_limit(last_raised(output), output)
    return _is_limit(raised, message) or bool(_MISSING_LIBRARY.match(raised))


def _is_limit(raised: str, text: str) -> bool:
    if raised.startswith("torch._dynamo.exc.Unsupported"):
        # With no driver, `torch.compile` traces into Triton's launcher as into any Python.
        return "/triton/runtime/" in text.partition("from user code:")[2]
    return bool(_LIMIT.match(raised))


def found_no_gpu(output: str) -> bool:
    return bool(_NO_GPU.search(output))


def stops_collection(output: str) -> bool:
    """Whether a limit of the simulation is why pytest could not import a file."""
    raised = _RAISED_IN_COLLECTION.findall(output)
    return bool(raised) and is_past_simulation(raised[-1], output)
