"""Every use of torch's private Python interfaces, which move between releases.

The C++ in `csrc` is the other place that depends on the version. The self-test covers both.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_cuda: Any = torch.cuda
_c10d: Any = torch.distributed.distributed_c10d
_CUDA_TYPE = 1  # c10::DeviceType::CUDA
_PLAIN = torch.Tensor, torch.nn.Parameter
IS_CUDA_BUILD = bool(_C._has_cuda)


def compiler_flags() -> list[str]:
    """As a wheel is built: with either one changed, some classes have another layout."""
    return ["-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]


def efficient_attention_shares_heads() -> bool:
    return bool(torch.__version__ >= "2.14.0a0")


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Keeps tensor subclasses and the user's modes out of what the simulator computes."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def as_kernel() -> Iterator[None]:
    """Autocast does not reach inside a kernel, either."""
    with plain_tensors(), _C._DisableAutocast():
        yield


def hide_from_dynamo(function: Callable[..., object]) -> None:
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def device_index(device: object) -> int:
    return int(_cuda._get_device_index(device, optional=True))


def storage_address(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def run_backward_in_calling_thread() -> None:
    """Where a line tracer sees it, and where a collective in it has the user's stack."""

    class Engine(_C._ImperativeEngine):  # type: ignore[misc]
        around: Callable[..., object] | None = None

        def run_backward(self, *arguments: Any, **options: Any) -> object:
            run = functools.partial(super().run_backward, *arguments, **options)
            with torch.autograd.set_multithreading_enabled(False):
                if self.around and (arguments[6:] or [options.get("accumulate_grad")])[0]:
                    return self.around(run, arguments[0] if arguments else options["tensors"])
                return run()

    torch.autograd.Variable._execution_engine = Engine()


def around_backward(around: Callable[[Callable[[], object], tuple[object, ...]], object]) -> None:
    """It is given each pass that fills `.grad`, and the tensors that it starts from."""
    vars(torch.autograd.Variable._execution_engine)["around"] = around


def local_address(tensor: Any) -> int:
    """Of the TensorImpl that holds this rank's values."""
    while type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return int(tensor._cdata)


def replace_cuda_runtime(
    *,
    initialise: Callable[[], None],
    count_by_driver: Callable[[], int],
    count_by_nvml: Callable[[], int],
    synchronize: Callable[..., None],
    properties: Callable[[int], object],
    is_bad_fork: Callable[[], bool],
) -> None:
    """Stand in for the functions of `torch._C` that call CUDA, and that a CPU wheel lacks."""

    def nothing(*_: object, **__: object) -> None:
        return None

    def exchange_device(index: int) -> int:
        if index < 0:
            return -1
        previous = int(_C._accelerator_getDeviceIndex())
        _C._accelerator_setDeviceIndex(index)
        return previous

    def current_stream(index: int) -> tuple[int, int, int]:
        return _C._accelerator_getStream(index).stream_id, index, _CUDA_TYPE

    sync_debug_mode = deque([0], maxlen=1)
    stand_ins: dict[str, Callable[..., object]] = {
        "init": initialise,
        "getDeviceCount": count_by_driver,
        "synchronize": synchronize,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": exchange_device,
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, index, _CUDA_TYPE),
        "setStream": lambda **ids: _C._accelerator_setStream(torch.Stream(**ids)),
        "canDeviceAccessPeer": lambda device, peer: device != peer,
        "isInBadFork": is_bad_fork,
        "memorySnapshot": lambda *_: {"segments": [], "device_traces": []},
        "hostMemoryStats": dict,
        "getAllocatorBackend": lambda: "native",
        "getArchFlags": lambda: "sm_80 sm_90 sm_100",
        "get_cudnn_benchmark_limit": lambda: 10,
        "set_cudnn_benchmark_limit": nothing,
        "ipc_collect": nothing,
        "clearCublasWorkspaces": nothing,
        "record_memory_history": nothing,
        "set_sync_debug_mode": sync_debug_mode.append,
        "get_sync_debug_mode": lambda: sync_debug_mode[-1],
        "sleep": nothing,
    }
    vars(_C).update({f"_cuda_{name}": function for name, function in stand_ins.items()})
    vars(_C).update(
        _has_cuda=True,
        _has_cudnn=False,
        _accelerator_synchronizeDevice=synchronize,
        _host_emptyCache=nothing,
        # Dynamo imports these with Inductor's CUDA graphs, to compile any optimiser.
        _cuda_CUDAAllocator_AllocatorState=object,
        _set_cached_tensors_enabled=nothing,
        _nvtx=SimpleNamespace(rangePushA=nothing, rangePop=nothing, markA=nothing),
    )
    # These were bound while torch.cuda was imported.
    vars(_cuda).update(
        _exchange_device=exchange_device,
        # Dynamo wants two distinct functions.
        _maybe_exchange_device=lambda index: exchange_device(index),
        _is_in_bad_fork=_C._cuda_isInBadFork,
        _device_count_nvml=count_by_nvml,
        _cached_device_count=None,
        _get_device_properties=properties,
        _queued_calls=[],  # checks of the real GPU
        _cudart=SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0),
    )
    _cuda.nvtx._nvtx = _C._nvtx


def replace_graphs(
    graph: type, is_capturing: Callable[[], bool], new_pool: Callable[[], tuple[int, int]]
) -> None:
    for module in _C, _cuda.graphs:
        vars(module).update(
            _cuda_isCurrentStreamCapturing=is_capturing, _graph_pool_handle=new_pool
        )
    _cuda.CUDAGraph = _cuda.graphs.CUDAGraph = graph


def map_tensors(change: Callable[[torch.Tensor], object], nested: object) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, nested)


def is_subclass(tensor: torch.Tensor) -> bool:
    """One that handles operators by itself, as DTensor does."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def users_of_storage(tensor: torch.Tensor) -> int:
    """Tensors. Its Python object is a user too."""
    return int(_C._storage_Use_Count(storage_address(tensor.untyped_storage()))) - 1


def wait_if_work(result: object) -> None:
    """For what an operator of `c10d` or a functional collective has returned."""
    if isinstance(result, torch.ScriptObject):
        _C._distributed_c10d.Work.unbox(result).wait()
    elif isinstance(result, torch.Tensor) and _C._distributed_c10d._get_work_registry_size():
        torch.ops._c10d_functional.wait_tensor(result)


def replace_cudnn(version: int) -> None:
    """Python code finds it there, and torch goes on choosing the kernels that do without it."""
    cudnn: Any = torch.backends.cudnn
    vars(cudnn.m).update(
        _init=lambda: False,
        version=lambda: version,
        is_available=lambda: True,
        is_acceptable=lambda tensor: False,
    )


def replace_jiterator(launch: Callable[..., object]) -> None:
    _C._cuda_jiterator_compile_and_launch_kernel = launch


def replace_allocator(
    *,
    statistics: Callable[[int], object],
    free_and_total: Callable[[int], tuple[int, int]],
    reset_peaks: Callable[[int], None],
    reset_totals: Callable[[int], None],
    set_fraction: Callable[[float, int], None],
    empty_cache: Callable[[], None],
) -> None:
    vars(_C).update(
        _cuda_emptyCache=empty_cache,
        _accelerator_emptyCache=empty_cache,
        _cuda_memoryStats=statistics,
        _cuda_resetPeakMemoryStats=reset_peaks,
        _cuda_resetAccumulatedMemoryStats=reset_totals,
        _cuda_setMemoryFraction=set_fraction,
        _accelerator_isAllocatorInitialized=_cuda.is_initialized,
        _accelerator_getDeviceStats=statistics,
        _accelerator_getMemoryInfo=free_and_total,
        _accelerator_resetPeakStats=reset_peaks,
        _accelerator_resetAccumulatedStats=reset_totals,
    )
    _cuda._cudart.cudaMemGetInfo = free_and_total


def replace_storage_sharing(
    share: Callable[[torch.UntypedStorage], bytes | None],
    open_shared: Callable[[int, bytes, int], torch.UntypedStorage],
) -> None:
    """torch.multiprocessing sends a handle, of which only the first three parts matter here."""
    storage: Any = torch.UntypedStorage
    storage._share_cuda_ = lambda s: (s.device.index, share(s), s.nbytes(), 0, b"", 0, b"", False)
    storage._new_shared_cuda = staticmethod(lambda *handle: open_shared(*handle[:3]))
    storage._release_ipc_counter_cuda = staticmethod(lambda *_: None)


def replace_peer_copies(functions: dict[str, Callable[..., object]]) -> None:
    vars(_C).update({f"_{name}": function for name, function in functions.items()})


def compile_without_gpu_code(
    has_used_gpu: Callable[[], bool], rewrite: Callable[[Any], object]
) -> None:
    """Inductor and TorchScript's fuser would write GPU kernels. Run their graphs op by op."""
    wrapper: Any = vars(torch)["_TorchCompileInductorWrapper"]
    with_inductor = wrapper.__call__

    def op_by_op(graph: object, inputs: object) -> object:
        return import_module("torch._dynamo.backends.debugging").boxed_nop(rewrite(graph), inputs)

    def compile_graph(self: object, graph: object, inputs: object, **options: object) -> object:
        if has_used_gpu():
            # The cache's key takes seconds to compute, and there would be nothing to keep.
            with import_module("torch._functorch.config").patch(enable_autograd_cache=False):
                backend = import_module("torch._dynamo").lookup_backend("aot_eager")
                return backend(graph, inputs, fw_compiler=op_by_op, bw_compiler=op_by_op)
        return with_inductor(self, graph, inputs, **options)

    wrapper.__call__ = compile_graph
    # Or Inductor would ask Triton for a driver, also for the CPU's code.
    vars(import_module("torch.utils._triton"))["has_triton"] = lambda: False
    _C._jit_override_can_fuse_on_gpu(False)
    _C._jit_override_can_fuse_on_gpu = lambda _: None


def inductor_decomposition(operator: object) -> Any:
    return import_module("torch._inductor.decomposition").select_decomp_table().get(operator)


def inductor_generates(operator: object) -> bool:
    """Or else it calls ATen, as it does by default for products and convolutions too."""
    tables = import_module("torch._inductor.lowering")
    lowering = operator not in tables.fallbacks and tables.lowerings.get(operator)
    return bool(lowering) and not lowering.__module__.startswith("torch._inductor.kernel.")


def intercepting(run: Callable[..., object]) -> AbstractContextManager[object]:
    """Within it, `run` is given each operator and its arguments."""

    class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> object:
            return run(op, *args, **kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def refuse_cuda_sources(cpp_extension: Any) -> None:
    """Such a kernel takes minutes to build, and its launch may then fail without a word."""
    build = cpp_extension._jit_compile

    def build_for_cpu(name: str, sources: list[str], *more: object, **options: object) -> object:
        given = inspect.signature(build).bind(name, sources, *more, **options).arguments
        if given.get("with_cuda") or any(str(each).endswith(".cu") for each in sources):
            raise NotImplementedError(
                f"This needs a real GPU: {name} is an extension built on CUDA"
            )
        return build(name, sources, *more, **options)

    cpp_extension._jit_compile = build_for_cpu


def replace_nccl(backend_class: type) -> None:
    """torch then builds its "nccl" groups as usual, around what `backend_class` returns."""
    vars(torch.distributed)["ProcessGroupNCCL"] = backend_class
    _C._distributed_c10d.ProcessGroupNCCL = backend_class
    _c10d.ProcessGroupNCCL = backend_class
    _c10d._NCCL_AVAILABLE = True
    _c10d.default_pg_nccl_timeout = _c10d.default_pg_nccl_timeout or _c10d.default_pg_timeout
    _C._nccl_version = lambda: 2 << 32 | 28 << 16
    _C._nccl_version_suffix = lambda: b""
    # torch calls these on whatever it takes for a ProcessGroupNCCL.
    for name in "_group_start", "_group_end", "_set_default_timeout":
        setattr(_C._distributed_c10d.Backend, name, lambda *_: None)


def make_backend(store: object, rank: int, size: int, add: Callable[[str], None]) -> object:
    """A backend made in C++ reaches Python inside a process group, which `add` finds by name."""
    c10d, name = _C._distributed_c10d, uuid.uuid4().hex
    carrier = c10d.ProcessGroup(store, rank, size)
    c10d._register_process_group(name, carrier)
    try:
        add(name)
    finally:
        c10d._unregister_process_group(name)
    return carrier._get_backend(torch.device("cuda"))


def is_nccl_backend(backend: Any) -> bool:
    return type(backend) is _C._distributed_c10d.Backend and backend.name() == "nccl"


def uses_nccl(backend: str | None, device: object) -> bool:
    """Whether init_process_group with these arguments makes an NCCL group."""
    if backend is None:
        return torch.cuda.is_available() and getattr(device, "type", "cuda") == "cuda"
    return "nccl" in str(backend).lower()


def gloo_group(boxed: object, is_cuda: bool) -> tuple[str, list[int], float] | None:
    """Its name, members and time-out. None if it was made by hand, or has been destroyed."""
    group = _C._distributed_c10d.ProcessGroup.unbox(boxed)
    members = _c10d._world.pg_group_ranks.get(group)
    options = getattr(
        group._get_backend(torch.device("cuda" if is_cuda else "cpu")), "options", None
    )
    if not members or not options:
        return None
    return group.group_name, list(members), options._timeout.total_seconds()


def default_store() -> Any:
    return _c10d._get_default_store()


def wrap_distributed(name: str, wrap: Callable[[Any], object]) -> None:
    """Wrap a function of torch.distributed, in each module that has imported it by now."""
    wrapped = wrap(getattr(_c10d, name))
    for module in torch.distributed, _c10d, sys.modules["torch.distributed.device_mesh"]:
        vars(module)[name] = wrapped


def before_default_group_ends(action: Callable[[], None]) -> None:
    """Whether it is destroyed or aborted, and whatever its backend."""
    update = _c10d._update_default_pg

    def update_default_pg(group: object) -> None:
        if group is None:
            action()
        update(group)

    _c10d._update_default_pg = update_default_pg


def spawn_worker() -> tuple[str, int] | None:
    """If `torch.multiprocessing.spawn` started this process: which call, and with what index."""
    process: Any = multiprocessing.current_process()
    if getattr(process, "_target", None) is not sys.modules["torch.multiprocessing.spawn"]._wrap:
        return None
    index = process._args[1]
    # A parent numbers its processes consecutively.
    return f"spawn/{process._parent_pid}/{process._identity[-1] - index}", index
