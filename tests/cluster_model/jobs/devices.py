"""What a process can do with simulated GPUs, without a process group."""

import copy
import ctypes
import importlib
import io
import os
import subprocess
import sys
from contextlib import nullcontext

import pynvml
import pytest
import torch
import torch.nn.functional as F
from scenarios import scenario
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from _fastci.plugin.gpu_memory import PeakCounter


def random(*shape, **options):
    return torch.randn(*shape or (4, 8), device="cuda", **options)


@scenario(backend=None)
def tensors_know_their_device():
    with torch.cuda.device(1):
        assert str(random().device) == "cuda:1"
    assert str(random().device) == "cuda:0"
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        random().to(4)
    with pytest.raises(torch.AcceleratorError):
        torch.cuda.set_device(4)
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        assert (torch.cuda.current_stream().priority, torch.cuda.Stream().priority) == (-1, 0)


@scenario(backend=None)
def devices_do_not_mix():
    for other in torch.ones(8), random().to(1):
        with pytest.raises(RuntimeError, match="same device"):
            random() + other
        with pytest.raises(RuntimeError, match="same device"):
            torch._foreach_add([random()], [other])
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        random().numpy()
    assert (random() * torch.tensor(2.0)).is_cuda


@scenario(backend=None)
def layers_give_the_values_and_gradients_of_the_cpu():
    for module, shape in [
        (nn.TransformerEncoderLayer(16, 2, 32, dropout=0), (4, 2, 16)),
        (nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4)), (2, 2, 8, 8)),
        (nn.RMSNorm(8), (4, 8)),
        (nn.LSTM(8, 4, 2, bidirectional=True), (3, 2, 8)),
        (nn.LSTM(8, 4, bias=False), (3, 2, 8)),
        (nn.GRU(8, 4, 2), (3, 2, 8)),
    ]:
        data, twin = torch.randn(shape), copy.deepcopy(module).cuda()
        outputs = module(data)[0], twin(data.cuda())[0]
        assert_close(*outputs, check_device=False)
        for output in outputs:
            output.square().mean().backward()
        gradients = ([p.grad for p in model.parameters()] for model in (module, twin))
        assert_close(*gradients, check_device=False)


@scenario(backend=None)
def attention_keeps_no_matrix_of_scores():
    padding = torch.arange(512, device="cuda") < 500
    for dtype, heads, options in [
        (torch.float32, 2, {"is_causal": True, "scale": 0.5}),
        (torch.float32, 2, {"attn_mask": padding.view(1, 512)}),
        (torch.half, 2, {"attn_mask": random(1, 2, 1, 512).half()}),
        (torch.half, 1, {"enable_gqa": True}),
    ]:
        query = random(1, 2, 384, 8, dtype=dtype, requires_grad=True)
        key = random(1, heads, 512, 8, dtype=dtype, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fused = F.scaled_dot_product_attention(query, key, key, **options)
        assert torch.cuda.max_memory_allocated() - before < 384 * 512
        with sdpa_kernel(SDPBackend.MATH):
            generic = F.scaled_dot_product_attention(query, key, key, **options)
        both = ([r, *torch.autograd.grad(r.square().sum(), (query, key))] for r in (fused, generic))
        tolerance = 1e-2 if dtype == torch.half else 1e-4
        assert_close(*both, rtol=tolerance, atol=tolerance)


@scenario(backend=None)
def attention_needs_an_enabled_kernel_that_fits():
    flash, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    single, mask = random(1, 1, 4, 8), random(4, 4) > 0
    for kernel, data, given, fits in [
        (flash, single.half(), None, True),
        (flash, single, None, False),
        (flash, single.half(), mask, False),
        (flash, single.half()[0], None, False),
        (efficient, single, mask, True),
        (efficient, single.double(), None, False),
        (efficient, random(1, 1, 4, 6), None, False),
    ]:
        refusal = pytest.raises(RuntimeError, match="No available kernel")
        with sdpa_kernel(kernel), nullcontext() if fits else refusal:
            F.scaled_dot_product_attention(data, data, data, given)


@scenario(backend=None)
def mixed_precision_trains():
    model, scaler = nn.Linear(8, 4).cuda(), torch.GradScaler(init_scale=16)
    optimizer, data, losses = torch.optim.AdamW(model.parameters(), fused=True), random(), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            logits = model(data)
            losses.append(F.nll_loss(logits.log_softmax(-1), torch.arange(4).cuda()))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (logits.dtype, losses[0].dtype) == (torch.half, torch.float32)
    assert losses[-1] < losses[0]


@scenario(backend=None)
def each_device_has_its_own_random_state():
    torch.manual_seed(1)
    states = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    start, first = torch.cuda.get_rng_state(), F.dropout(random())
    assert not torch.equal(first, F.dropout(random()))
    torch.cuda.set_rng_state(start)
    assert_close(F.dropout(random()), first)
    assert_close((torch.get_rng_state(), torch.cuda.get_rng_state(1)), states)


@scenario(backend=None)
def recomputation_repeats_the_dropout_mask():
    data = random(requires_grad=True)
    output = checkpoint(F.dropout, data, use_reentrant=True)
    output.sum().backward()
    assert_close(output, data * data.grad)


@scenario(backend=None)
def streams_and_events_are_labels():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    with torch.cuda.stream(stream):
        random().record_stream(stream)
        assert torch.cuda.current_stream() == stream
    torch.cuda.current_stream().wait_stream(stream)
    stream.record_event(end).synchronize()
    assert torch.cuda.current_stream() != stream
    assert start.elapsed_time(end) > 0


@scenario(backend=None)
def tensors_are_saved_copied_and_pinned():
    tensor, file = random().to(1), io.BytesIO()
    torch.save(tensor, file)
    assert_close([torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(tensor)], [tensor] * 2)
    assert tensor.cpu().pin_memory().is_pinned()
    assert not tensor.cpu().is_pinned()


@scenario(backend=None)
def freed_storage_raises_until_it_is_resized():
    tensor = random()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()
    tensor.untyped_storage().resize_(tensor.nbytes)
    assert tensor.fill_(1).sum() == tensor.numel()


@scenario(backend=None)
def a_kernel_that_only_a_gpu_has_says_so():
    with pytest.raises(NotImplementedError, match="needs a real GPU"):
        torch.cudnn_affine_grid_generator(random(1, 2, 3), 1, 1, 2, 2)
    with pytest.raises(NotImplementedError, match="needs a real GPU"):
        importlib.import_module("torch.utils.cpp_extension").load("fused", ["fused.cu"])


EXTENSION = """
#include <cstring>
#include <exception>
extern "C" int __cudaPushCallConfiguration();
extern "C" const char* launch() try {
  return __cudaPushCallConfiguration() ? "nothing ran" : "it ran";
} catch (const std::exception& error) {
  return strdup(error.what());
}"""
RUNTIME_WITHOUT_DRIVER = 'extern "C" int __cudaPushCallConfiguration() { return 35; }'


@scenario(backend=None)
def a_launch_that_an_extension_does_not_check_says_so_too():
    for name, source in ("runtime", RUNTIME_WITHOUT_DRIVER), ("extension", EXTENSION):
        path = f"{os.environ['FOLDER']}/{name}.so"
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    assert library.launch().startswith(b"This needs a real GPU")


@scenario(backend=None)
def a_line_tracer_sees_the_backward_pass():
    called, data = [], random(requires_grad=True)
    data.register_hook(hook := lambda gradient: gradient)
    sys.settrace(lambda frame, *_: called.append(frame.f_code))
    data.sum().backward()
    sys.settrace(None)
    assert hook.__code__ in called


@scenario(backend=None)
def visible_devices_are_read_until_first_use():
    for listed, count in ("", 0), ("1,7,2", 1), ("3,1", 2):
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
    random()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert torch.cuda.device_count() == 2


@scenario(backend=None)
def use_is_reported_once_a_test():
    meter = PeakCounter(f"{os.environ['FOLDER']}/meter")
    random().to(2).sum()
    kept = random(1000)
    meter.start_test(seed=0)
    random(256).neg()
    assert meter.peak_bytes == 2048 < kept.nbytes


def fork_can_use_gpu():
    if not (child := os.fork()):
        try:
            os._exit(random() is None)
        except RuntimeError as error:
            os._exit(2 if "forked subprocess" in str(error) else 1)
    return {0: True, 2: False}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


@scenario(backend=None)
def a_fork_cannot_use_the_gpu_that_its_parent_has_used():
    random()
    assert not fork_can_use_gpu()


@scenario(backend=None)
def a_fork_cannot_use_a_gpu_that_its_parent_has_asked_the_driver_about():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 4)
    assert fork_can_use_gpu()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    assert torch.cuda.is_available()
    assert not fork_can_use_gpu()


@scenario(backend=None)
def memory_is_counted_for_each_device():
    kept = random(1000).sin().cos()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 8192)
    assert torch.cuda.memory_allocated(1) == 0
    torch.cuda.reset_peak_memory_stats()
    kept.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 4096)
    grown = torch.neg(random(1000), out=random(0))
    assert torch.cuda.memory_allocated() == 4096 >= grown.nbytes
    assert "4096 B" in torch.cuda.memory_summary()


@scenario(backend=None)
def freed_memory_stays_reserved_until_the_cache_is_emptied():
    kept = random()
    random(1 << 20)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (512, 6 << 20)
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (2 << 20, 6 << 20)
    assert torch.cuda.mem_get_info(kept.device) == ((80 << 30) - (2 << 20), 80 << 30)


@scenario(backend=None)
def a_gpu_runs_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    torch.cuda.set_per_process_memory_fraction(1e-6)
    with pytest.raises(torch.OutOfMemoryError):
        random(100_000)
    assert torch.cuda.memory_allocated() == 0


@scenario(backend=None)
def data_parallel_splits_a_batch_among_the_gpus():
    model, data = nn.Linear(8, 2).cuda(), random()
    expected = torch.autograd.grad(model(data).square().sum(), model.weight)
    output = nn.DataParallel(model)(data)
    assert_close(output, model(data))
    assert_close(torch.autograd.grad(output.square().sum(), model.weight), expected)


@scenario(backend=None)
def a_tensor_sent_to_another_process_is_shared():
    sender, receiver = torch.multiprocessing.Pipe()
    if not (child := os.fork()):
        for _ in range(2):
            receiver.recv().add_(1)
        os._exit(0)
    tensor = torch.zeros(4, device="cuda:1")
    sender.send(tensor[1:])
    sender.send(tensor[2:])
    os.waitpid(child, 0)
    assert tensor.tolist() == [0, 1, 2, 2]


@scenario(backend=None)
def sparse_gradients_train():
    table = nn.Embedding(5, 2, sparse=True)
    tables = table, copy.deepcopy(table).to(1)
    for each in tables:
        for rows in [0, 3, 3], [1]:
            each(torch.tensor(rows, device=each.weight.device)).square().sum().backward()
        assert (each.weight.grad.is_sparse, each.weight.grad.device) == (True, each.weight.device)
        torch.optim.SparseAdam(each.parameters()).step()
    assert_close(*(each.weight for each in tables), check_device=False)


@scenario(backend=None)
def old_tensor_types_work():
    tensor = torch.cuda.LongTensor([3])
    assert_close(tensor, torch.tensor([3], device="cuda"))
    assert isinstance(torch.cuda.LongTensor(size=(2, 3)), torch.cuda.LongTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.LongTensor)
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"


@scenario(backend=None)
def generators_share_a_state_through_the_graph_safe_calls():
    random()
    default = torch.cuda.default_generators[0]
    other = default.clone_state()
    default.graphsafe_set_state(other)
    random()
    assert other.get_offset() == default.get_offset() == 8


@scenario(backend=None)
def other_tools_see_the_same_gpus():
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    listed = [row.split(", ") for row in subprocess.check_output(query, text=True).splitlines()]
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    assert listed == [
        [pynvml.nvmlDeviceGetUUID(each), str(pynvml.nvmlDeviceGetMemoryInfo(each).total >> 20)]
        for each in handles
    ]
    assert len(listed) == torch.cuda.device_count()
    os.environ["CUDA_VISIBLE_DEVICES"] = listed[2][0]
    found = torch.cuda.get_device_properties(0)
    assert [f"GPU-{found.uuid}", str(found.total_memory >> 20)] == listed[2]
    assert torch.version.cuda


@scenario(backend=None)
def asking_about_devices_is_no_use_of_them():
    assert torch.cuda.get_device_capability(3) == (8, 0)
    for mode in (1, 0):
        torch.cuda.set_sync_debug_mode(mode)
        assert torch.cuda.get_sync_debug_mode() == mode
    with torch.backends.cudnn.flags(enabled=True):
        assert torch.backends.cudnn.is_available()
        assert torch.backends.cudnn.version() >= 90000
    torch.manual_seed(0)
    torch.ones(2, requires_grad=True).sum().backward()


@scenario(backend=None)
def the_environment_may_be_cleared():
    os.environ.clear()
    assert random().is_cuda
