"""What CUDA's kernels refuse though the CPU's take it, and the reverse."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from scenarios import scenario
from torch import nn
from torch.testing import assert_close

BF16 = torch.bfloat16


def ones(*shape, dtype=torch.float32, device="cuda"):
    return torch.ones(shape, dtype=dtype, device=device)


def whole(*shape, device="cuda"):
    return ones(*shape, dtype=torch.long, device=device)


def refused(words):
    return pytest.raises(RuntimeError, match=re.escape(words))


def on_gpu(tensor):
    return tensor.detach().cuda().requires_grad_(tensor.requires_grad)


@scenario(backend=None)
def indices_are_on_the_cpu_or_beside_the_tensor():
    for data, device in (ones(4, device="cpu"), "cuda"), (ones(4), "cuda:1"):
        with refused(f"on the same device as the indexed tensor ({data.device})"):
            data[whole(2, device=device)]
        data[whole(2, device=device)] = 5
        assert data[whole(1, device="cpu")].tolist() == [5]


@scenario(backend=None)
def written_values_are_beside_the_tensor_unless_they_are_scalars():
    data = ones(4)
    for device in "cpu", "cuda:1":
        with refused("to be on the same device"):
            data[whole(2)] = ones(2, device=device)
        with refused(f"expected device cuda:0 but got device {device} for value tensor"):
            data.index_put_([whole(2)], ones(2, device=device), accumulate=True)
        data.index_put_([whole(1)], ones(device=device), accumulate=True)
    assert data.tolist() == [1, 3, 1, 1]
    assert data.index_put_([data > 1], 7 * ones(1, device="cpu")).tolist() == [1, 7, 1, 1]


@scenario(backend=None)
def only_some_operators_take_a_scalar_from_elsewhere():
    scalar, mask = torch.tensor(2.0), ones(3, dtype=torch.bool)
    for function in F.mse_loss, torch.equal, torch.logaddexp:
        with refused("to be on the same device"):
            function(ones(), scalar)
    with refused("to be on the same device"):
        ones(3).clamp(max=scalar)
    with refused("got mask on cpu and self on cuda:0"):
        ones(3).masked_fill(mask.cpu(), 0)
    assert torch.maximum(ones(1), scalar).tolist() == [2]
    assert torch.where(mask, scalar.to(1), ones(3)).tolist() == [2, 2, 2]


@scenario(backend=None)
def layers_refuse_parameters_of_another_type():
    unbiased = nn.GroupNorm(2, 4)
    unbiased.bias = None
    for layer in nn.LayerNorm(4), nn.GroupNorm(2, 4), unbiased:
        with refused("expected scalar type BFloat16 but found Float"):
            layer.cuda()(ones(2, 4, dtype=BF16))
        with torch.autocast("cuda", BF16):
            assert layer(ones(2, 4, dtype=BF16)).dtype == torch.float32
    with refused("BFloat16"):
        F.conv2d(ones(1, 1, 2, 2, dtype=BF16), ones(1, 1, 2, 2, dtype=BF16), ones(1))


@scenario(backend=None)
def batch_norm_keeps_float_statistics_beside_half_weights():
    reference, data = nn.BatchNorm1d(3), torch.randn(8, 3).to(BF16)
    layer = copy.deepcopy(reference).cuda()
    layer.weight, layer.bias = (nn.Parameter(each.to(BF16)) for each in layer.parameters())
    for module, batch in (reference, data.float()), (layer, data.cuda()):
        module(batch)[0].sum().backward()
    assert_close(layer.running_var.cpu(), reference.running_var)
    assert_close(layer.weight.grad.cpu(), reference.weight.grad.to(BF16))


@scenario(backend=None)
def types_that_only_the_cpu_has_are_refused():
    for kernel, function, *shapes in [
        ("addmm_cuda", torch.mm, (2, 2), (2, 2)),
        ("addmm_cuda", F.linear, (2, 2), (2, 2), (2,)),
        ("baddbmm_cuda", lambda *both: torch.einsum("bij,bjk", *both), (2, 2, 2), (2, 2, 2)),
        ("dot", torch.dot, (2,), (2,)),
        ("slow_conv2d_cuda", F.conv1d, (1, 1, 4), (1, 1, 2)),
        ("conv_depthwise2d_forward_cuda", lambda *b: F.conv1d(*b, groups=2), (1, 2, 4), (2, 1, 2)),
        ("avg_pool2d_out_cuda_frame", lambda image: F.avg_pool2d(image, 2), (1, 2, 2)),
    ]:
        function(*(whole(*shape, device="cpu") for shape in shapes))
        with refused(f"\"{kernel}\" not implemented for 'Long'"):
            function(*(whole(*shape) for shape in shapes))
    with refused("Could not run 'aten::histogram.bin_ct' with arguments from the 'CUDA' backend"):
        torch.histogram(ones(4), 2)
    assert (whole(2, 2) @ whole(2, 0)).shape == (2, 0)  # no kernel is launched


@scenario(backend=None)
def a_fused_optimiser_reads_its_scalars_on_the_gpu():
    def step(lr=0.1, **scalars):
        options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "lr": lr, **scalars}
        flags = dict.fromkeys(["nesterov", "maximize", "is_first_step"], False)
        torch._fused_sgd_([ones(2)], [ones(2)], [], **options, **flags)

    step(ones(device="cpu").double(), grad_scale=ones(), found_inf=ones())
    for name in "grad_scale", "found_inf":
        with refused(f"illegal memory access was encountered: {name}"):
            step(**{name: ones(device="cpu")})
    with refused("expected scalar type Float but found Double"):
        step(ones().double())


@scenario(backend=None)
def gradients_in_bfloat16_cannot_be_unscaled():
    weight, scaler = ones(2, dtype=BF16).requires_grad_(), torch.GradScaler()
    scaler.scale(weight.sum()).backward()
    with refused("unscale_cuda\" not implemented for 'BFloat16'"):
        scaler.step(torch.optim.SGD([weight]))


@scenario(backend=None)
def a_type_is_judged_after_promotion():
    with refused("\"igamma_cuda\" not implemented for 'Half'"):
        torch.igamma(whole(2), ones(2, dtype=torch.half))
    assert torch.igamma(ones(2, dtype=torch.half), ones(2)).dtype == torch.float32


@scenario(backend=None)
def shapes_and_options_that_cuda_lacks_are_refused():
    with refused("powers of two when computing in half precision, but got a signal size of[6]"):
        torch.fft.rfft(ones(6, dtype=torch.half))
    with refused("needs to be greater than 16, but got 8"):
        torch._int_mm(*[ones(8, 8, dtype=torch.int8)] * 2)
    with refused("not implemented for 'Bool'"):
        ones(2, dtype=torch.bool).scatter_reduce(0, whole(2), ones(2, dtype=torch.bool), "amax")
    with refused("\"fused_dropout\" not implemented for 'ComplexFloat'"):
        F.dropout(ones(2, dtype=torch.cfloat))
    with refused("\"embedding_renorm_cuda_\" not implemented for 'ComplexFloat'"):
        F.embedding(whole(1), ones(2, 2, dtype=torch.cfloat), max_norm=1)
    table = ones(2, 2, dtype=BF16).requires_grad_()
    F.embedding_bag(whole(1, 2), table, mode="sum").sum().backward()
    with refused("\"embedding_bag_backward_cuda_max\" not implemented for 'BFloat16'"):
        F.embedding_bag(whole(1, 2), table, mode="max").sum().backward()
    with refused("other than `gels` is not supported on CUDA"):
        torch.linalg.lstsq(ones(2, 2), ones(2, 2), driver="gelsd")


@scenario(backend=None)
def a_nondeterministic_kernel_is_refused_on_request():
    torch._C._set_deterministic_algorithms(True)  # the public function imports Inductor
    scores = ones(1, 2, 4, 4).requires_grad_()
    with refused("adaptive_avg_pool2d_backward_cuda does not have a deterministic"):
        F.adaptive_avg_pool2d(scores, 2).sum().backward()
    with refused("embedding_bag_backward_cuda_max does not have a deterministic"):
        F.embedding_bag(whole(1, 2), scores[0, 0], mode="max").sum().backward()
    with refused("nll_loss2d_forward_out_cuda_template does not have a deterministic"):
        F.cross_entropy(scores, whole(1, 4, 4))
    assert F.cross_entropy(scores, whole(1, 4, 4), reduction="none").shape == (1, 4, 4)
    assert torch.histc(whole(3), 2, 0, 1).tolist() == [0, 3]


@scenario(backend=None)
def types_that_only_cuda_has_give_the_values_of_a_wider_one():
    for function, dtype in [
        (lambda x: F.avg_pool3d(x, 2), BF16),
        (lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True), torch.half),
        (lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True), BF16),
        (lambda x: torch.fft.irfft2(torch.fft.rfft2(x).sin()), torch.half),
    ]:
        narrow = (torch.rand(1, 2, 4, 4) / 8).to(dtype).requires_grad_()
        outcomes = []
        for data in on_gpu(narrow), narrow.float():
            result = function(data)
            outcomes.append([result, *torch.autograd.grad(result.square().sum(), data)])
        expected = [each.to("cuda", dtype) for each in outcomes[1]]
        assert_close(outcomes[0], expected, rtol=0.02, atol=0.002)
    assert torch.tensor([1j, torch.nan]).cuda().nansum() == 1j
    product = torch.mm(ones(1, 257, dtype=BF16), ones(257, 1, dtype=BF16), torch.float32)
    assert_close(product, 257 * ones(1, 1))


@scenario(backend=None)
def integers_are_counted():
    for dtype in torch.int32, torch.int64:
        experts, out = torch.tensor([0, 2, 2], dtype=dtype).cuda(), ones(0, dtype=dtype)
        assert_close(torch.histc(experts, 3, 0, 3), experts.new_tensor([1, 0, 2]))
        assert torch.histc(experts, 2, out=out) is out
        assert out.tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="This needs a real GPU"):
        torch.histc(whole(1) << 60)


@scenario(backend=None)
def depthwise_convolutions_run():
    for kind, shape in (nn.Conv1d, (2, 3, 6)), (nn.Conv3d, (1, 3, 4, 4, 4)):
        layer, data = kind(3, 6, 2, stride=2, padding=1, groups=3), torch.randn(shape)
        assert_close(copy.deepcopy(layer).cuda()(data.cuda()).cpu(), layer(data))


def stepped(kind, **options):
    weight = nn.Parameter(ones(2, 3))
    weight.grad = torch.arange(6.0).view(2, 3).cuda()
    optimizer = kind([weight], fused=True, **options)
    optimizer.step()
    return optimizer, weight, optimizer.state[weight]


@scenario(backend=None)
def fused_optimisers_want_their_state_like_the_parameters():
    for kind, name, options, words in [
        (torch.optim.AdamW, "exp_avg", {}, "must have same dtype, device, and layout"),
        (torch.optim.SGD, "momentum_buffer", {"momentum": 0.9}, "check_fast_path_restrictions"),
    ]:
        optimizer, _, state = stepped(kind, **options)
        state[name] = state[name].t().contiguous().t()
        with refused(words):
            optimizer.step()
        state[name] = state[name].contiguous().cpu()
        with refused("same device"):
            optimizer.step()
    optimizer, _, state = stepped(torch.optim.Adam)
    state["step"] = state["step"].cpu()
    with refused("same device"):
        optimizer.step()


@scenario(backend=None)
def fused_adam_may_keep_its_state_in_bfloat16():
    weights = []
    for dtype in torch.float32, BF16:
        optimizer, weight, state = stepped(torch.optim.AdamW, lr=0.1)
        state.update({name: state[name].to(dtype) for name in ("exp_avg", "exp_avg_sq")})
        optimizer.step()
        assert_close(state["exp_avg"], (0.19 * weight.grad).to(dtype))
        weights.append(weight)
    assert_close(*weights, rtol=0, atol=1e-3)


@scenario(backend=None)
def an_integer_over_zero_gives_set_bits():
    total, count = torch.tensor([-7, 7]).cuda(), torch.tensor([2, 0]).cuda()
    assert torch.where(count > 0, total // count, 0).tolist() == [-4, 0]
    assert total.clone().div_(count, rounding_mode="trunc").tolist() == [-3, 2**32 - 1]
    assert (total.int() // 0).tolist() == [-2, -1]
    assert (total.int() % 0).tolist() == [-1, -1]
    assert (5 % count.byte()).tolist() == [1, 255]
    assert (total / count).tolist() == [-3.5, torch.inf]


@scenario(backend=None)
def a_product_in_float8_needs_a_newer_gpu():
    matrix = ones(16, 16).to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match=r"needs a real GPU.*compute capability >= 9"):
        torch._scaled_mm(matrix, matrix.t(), ones(), ones(), out_dtype=BF16)


@scenario(backend=None)
def an_optimiser_is_compiled():
    weight = nn.Parameter(ones(2))
    weight.grad = ones(2)
    torch.compiler.cudagraph_mark_step_begin()
    torch.compile(torch.optim.SGD([weight], lr=0.5).step, mode="reduce-overhead")()
    assert weight.tolist() == [0.5, 0.5]


@scenario(backend=None)
def a_compiled_graph_is_refused_only_where_inductor_calls_aten():
    def distance(value):
        return F.mse_loss(value, torch.tensor(3.0))

    value = ones().requires_grad_()
    torch.compile(distance, fullgraph=True)(value).backward()
    assert value.grad == -4
    with refused("to be on the same device"):
        distance(value)

    def products(left, right):
        return torch.cond(left.sum() > 0, torch.mm, torch.mm, (left, right)), left @ left[0]

    compiled = torch.compile(products, fullgraph=True, dynamic=False)
    outer, by_vector = compiled(whole(2, 1), whole(1, 2))  # both are decomposed
    assert (outer.tolist(), by_vector.tolist()) == ([[1, 1], [1, 1]], [1, 1])
    with refused("\"addmm_cuda\" not implemented for 'Long'"):
        compiled(whole(2, 2), whole(2, 2))
    torch._C._set_deterministic_algorithms(True)
    with refused("_histc_cuda with floating point input does not have a deterministic"):
        torch.compile(lambda data: data.histc(), fullgraph=True)(ones(2))
