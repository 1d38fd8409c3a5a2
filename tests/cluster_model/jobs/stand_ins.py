"""Each stand-in against torch's own way to compute the same, on the CPU where that is possible."""

import copy
import importlib.metadata
import importlib.util
import os
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from scenarios import scenario
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from _fastci_devices import settings

BF16, LOOSE = torch.bfloat16, {"atol": 0.03, "rtol": 0.03}


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape).to("cuda", dtype).requires_grad_()


def agree(ours, theirs, inputs, **tolerance):
    """In their values, and in the gradients of `inputs`."""
    assert_close(ours.float().cpu(), theirs.float().cpu(), **tolerance)
    direction = torch.randn(ours.shape)
    losses = ((each.float().cpu() * direction).sum() for each in (ours, theirs))
    assert_close(*(torch.autograd.grad(each, inputs) for each in losses), **tolerance)


def attention(q, k, v, sees=None, **options):
    """Of (batch, position, head, feature)."""
    operands = (each.cpu().float().transpose(1, 2) for each in (q, k, v))
    return functional.scaled_dot_product_attention(
        *operands, sees, enable_gqa=True, **options
    ).transpose(1, 2)


@scenario(backend=None)
def a_library_is_there_only_for_code_that_cannot_do_without():
    assert importlib.util.find_spec("flash_attn") is None
    try:
        import flash_attn
    except ImportError:
        flash_attn = None
    assert flash_attn is None
    with pytest.raises(pytest.skip.Exception):
        pytest.importorskip("apex")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("transformer-engine")
    try:
        import apex
    except ImportError as error:
        raise RuntimeError("This job needs apex") from error
    assert apex.optimizers.FusedAdam


@scenario(backend=None)
def a_library_that_the_project_lists_counts_as_installed():
    settings.variables["FASTCI_STAND_INS"] = "flash-attn"
    assert importlib.util.find_spec("flash_attn")
    assert importlib.metadata.version("flash_attn").startswith("2.")
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash-attn"]
    with pytest.raises(ModuleNotFoundError):
        import apex  # noqa: F401


@scenario(backend=None)
def a_package_with_no_kernels_is_not_hidden():
    folder = Path(os.environ["FOLDER"])
    (folder / "apex.py").write_text("OWN = True")
    sys.path.append(str(folder))
    assert importlib.import_module("apex").OWN


@scenario(backend=None)
def flash_attention_aligns_its_masks_at_the_end():
    from flash_attn import flash_attn_func

    q, k, v = (
        random(2, 3, 4, 8, dtype=BF16),
        random(2, 7, 2, 8, dtype=BF16),
        random(2, 7, 2, 8, dtype=BF16),
    )
    sees = torch.ones(3, 7, dtype=torch.bool).tril(4)
    agree(flash_attn_func(q, k, v, causal=True), attention(q, k, v, sees), (q, k, v), **LOOSE)
    windowed = flash_attn_func(q, k, v, softmax_scale=0.2, causal=True, window_size=(2, -1))
    agree(windowed, attention(q, k, v, sees.triu(2), scale=0.2), (q, k, v), **LOOSE)
    assert not flash_attn_func(k, q[:, :, :2], q[:, :, :2], causal=True)[:, :4].any()
    ones = torch.ones_like(v, requires_grad=True)
    dropped = flash_attn_func(q, k, ones, dropout_p=0.5)
    assert_close(
        torch.autograd.grad(dropped.float().sum(), ones)[0].float().sum(),
        dropped.float().sum(),
        **LOOSE,
    )
    for operands, words in (
        ((q.float(), k.float(), v.float()), "fp16 and bf16"),
        ((q.cpu(), k, v), "must be on CUDA"),
        ([each.repeat(1, 1, 1, 33) for each in (q, k, v)], "at most 256"),
        ((q[:, :, :3], k, v), "must divide"),
    ):
        with pytest.raises(RuntimeError, match=words):
            flash_attn_func(*operands)


@scenario(backend=None)
def packed_sequences_do_not_see_each_other():
    from flash_attn import flash_attn_varlen_qkvpacked_func
    from flash_attn.bert_padding import pad_input, unpad_input
    from torch.nn.attention.varlen import varlen_attn
    from transformer_engine.pytorch import DotProductAttention

    qkv, is_token = random(2, 5, 3, 2, 8, dtype=BF16), torch.arange(5) < torch.tensor([[3], [5]])
    packed, indices, starts, longest, _ = unpad_input(qkv, is_token.cuda())
    q, k, v = packed.unbind(1)
    layer = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    for result in (
        flash_attn_varlen_qkvpacked_func(packed, starts, longest, causal=True),
        varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0)),
        layer(q, k, v, cu_seqlens_q=starts, cu_seqlens_kv=starts).view_as(q),
    ):
        wanted = attention(*qkv.unbind(2), is_causal=True) * is_token[..., None, None]
        result = pad_input(result, indices, 2, 5)
        assert_close(result.float().cpu(), wanted, **LOOSE)
        gradients = (
            torch.autograd.grad(each.float().square().sum(), qkv, retain_graph=True)
            for each in (result, wanted)
        )
        assert_close(*gradients, atol=0.08, rtol=0.03)
    with pytest.raises(RuntimeError, match="int32"):
        flash_attn_varlen_qkvpacked_func(packed, starts.long(), longest)


@scenario(backend=None)
def rotary_embedding_multiplies_complex_numbers():
    from flash_attn.layers.rotary import apply_rotary_emb
    from transformer_engine.pytorch.attention import rope

    x, angles = random(2, 5, 3, 8), torch.arange(5.0)[:, None] * 1e4 ** -(torch.arange(4) / 4)
    turns = torch.polar(torch.ones(()), angles)[:, None].cuda()
    wanted = torch.view_as_real(torch.view_as_complex(x.view(2, 5, 3, 4, 2)) * turns).flatten(3)
    assert_close(
        apply_rotary_emb(x, angles.cos().cuda(), angles.sin().cuda(), interleaved=True), wanted
    )
    halves = torch.complex(*x.chunk(2, -1)) * turns
    table = rope.RotaryPositionEmbedding(8)(5)
    assert_close(
        rope.apply_rotary_pos_emb(x, table, "bshd"), torch.cat([halves.real, halves.imag], -1)
    )


@scenario(backend=None)
def fused_optimisers_step_as_torchs_do():
    from apex.optimizers import FusedAdam, FusedSGD

    from _fastci_devices.libraries import deepspeed_ops

    decay = {"lr": 0.1, "weight_decay": 0.2}
    nesterov = {"momentum": 0.9, "nesterov": True, **decay}
    for ours, theirs in (
        (lambda p: FusedAdam(p, **decay), lambda p: torch.optim.AdamW(p, **decay)),
        (
            lambda p: FusedAdam(p, adam_w_mode=False, **decay),
            lambda p: torch.optim.Adam(p, **decay),
        ),
        (lambda p: FusedSGD(p, **nesterov), lambda p: torch.optim.SGD(p, **nesterov)),
    ):
        weights = [nn.Parameter(torch.linspace(-1, 1, 6, device=each)) for each in ("cuda", "cpu")]
        optimizers = [ours(weights[:1]), theirs(weights[1:])]
        for gradient in torch.randn(3, 6):
            for weight, optimizer in zip(weights, optimizers, strict=True):
                weight.grad = gradient.to(weight.device)
                optimizer.step()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_close(weights[0].cpu(), weights[1])
    with pytest.raises(RuntimeError, match="on cuda"):
        FusedAdam(weights[1:]).step()

    builder = type("Builder", (), {"name": "fused_lion", "load": lambda _: pytest.fail("nvcc")})
    deepspeed_ops.adapt(SimpleNamespace(OpBuilder=builder, CUDAOpBuilder=builder))
    gradient, weight, moment = (
        torch.tensor(each).cuda() for each in ([1.0, -3], [1.0, 1], [-2.0, 0])
    )
    builder().load().multi_tensor_lion(
        0, None, [[gradient], [weight], [moment]], 0.1, 0.5, 0.75, 1, 1
    )
    assert_close(torch.cat([weight, moment]).cpu(), torch.tensor([1, 1, -1.25, -0.75]))
    builder.name, ours, theirs = "cpu_adam", torch.ones(2), nn.Parameter(torch.ones(2))
    theirs.grad = torch.tensor([0.5, -2])
    torch.optim.AdamW([theirs], **decay).step()
    builder().load().create_adam(7, 0.1, 0.9, 0.999, 1e-8, 0.2, True, False)
    builder().load().adam_update(
        7, 1, 0.1, 0.9, 0.999, 1e-8, 0.2, True, ours, theirs.grad, *torch.zeros(2, 2)
    )
    assert_close(ours, theirs)
    builder.name = "cpu_adagrad"
    torch.optim.Adagrad([theirs], lr=0.1).step()
    builder().load().adagrad_update(7, 1, 0.1, 1e-10, 0, ours, theirs.grad, torch.zeros(2))
    assert_close(ours, theirs)
    builder.name, weight = "fused_lamb", nn.Parameter(torch.tensor([3.0, 4]).cuda())
    moments, settings = torch.zeros(2, 2).cuda(), (0.1, 0, 0, 10, 0.01, 0, 2, 1, 1, 0, 0)
    trust = builder().load().lamb(weight, weight[:0], *moments, theirs.grad.cuda(), *settings)
    assert trust.item() == pytest.approx(5 / 2**0.5)
    assert_close(weight.cpu(), torch.tensor([3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]))


@scenario(backend=None)
def apexs_kernels_over_lists_note_an_overflow():
    import amp_C
    from apex.multi_tensor_apply import multi_tensor_applier
    from apex.normalization import FusedLayerNorm, FusedRMSNorm
    from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32

    flag, parts = torch.zeros(1, dtype=torch.int32).cuda(), [random(3), random(2, 2)]
    norm, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [parts], False)
    assert_close(norm[0], nn.utils.get_total_norm(parts))
    for factor, overflows in (torch.inf, 0), (1, 1):
        multi_tensor_applier(amp_C.multi_tensor_scale, flag, [parts, parts], factor)
        assert flag.item() == overflows
    x, total = random(2, 3, 4), torch.ones(4, 4).cuda()
    agree(FusedLayerNorm(4).cuda()(x), nn.LayerNorm(4)(x.cpu()), x, atol=1e-4, rtol=1e-4)
    agree(FusedRMSNorm(4).cuda()(x), nn.RMSNorm(4, 1e-5)(x.cpu()), x, atol=1e-4, rtol=1e-4)
    wgrad_gemm_accum_fp32(x, x.sin(), total)
    assert_close(total, 1 + torch.einsum("bso,bsi->oi", x.sin(), x))


@scenario(ranks=2)
def a_parallel_mlp_equals_a_whole_one(rank):
    import transformer_engine.pytorch as te

    for is_sequence_split in False, True:
        torch.manual_seed(0)
        whole = nn.Sequential(
            nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU("tanh"), nn.Linear(12, 8)
        ).cuda()
        options = {"tp_group": dist.group.WORLD, "sequence_parallel": is_sequence_split}
        split = te.LayerNormMLP(
            8, 12, set_parallel_mode=True, fuse_wgrad_accumulation=True, **options
        )
        own = {
            "fc1_weight": whole[1].weight.chunk(2)[rank],
            "fc1_bias": whole[1].bias.chunk(2)[rank],
        }
        own |= {"fc2_weight": whole[3].weight.chunk(2, 1)[rank], "fc2_bias": whole[3].bias}
        split.load_state_dict(own, strict=False)
        for each in split.parameters():
            each.main_grad = torch.ones_like(each)
        x, rows = random(4, 3, 8), slice(2 * rank, 2 * rank + 2) if is_sequence_split else slice(4)
        part = x[rows].detach().requires_grad_()
        for model, inputs in (whole, x), (split, part):
            model(inputs).square().sum().backward()
        assert_close(split(part), whole(x)[rows])
        assert_close(part.grad, x.grad[rows])
        assert_close(split.fc1_weight.main_grad - 1, whole[1].weight.grad.chunk(2)[rank])
        assert_close(split.fc2_weight.main_grad - 1, whole[3].weight.grad.chunk(2, 1)[rank])


@scenario(ranks=2)
def a_context_and_a_vocabulary_are_split(rank):
    import transformer_engine.pytorch as te

    torch.manual_seed(0)
    qkv, own = random(3, 2, 8, 2, 8, dtype=BF16), [[0, 1, 6, 7], [2, 3, 4, 5]][rank]
    layer = te.DotProductAttention(2, 8, qkv_format="bshd", cp_group=dist.group.WORLD)
    ours, wanted = layer(*qkv[:, :, own]), attention(*qkv, is_causal=True).flatten(2)
    assert_close(ours.float().cpu(), wanted[:, own], **LOOSE)
    gradients = (
        torch.autograd.grad(each.float().square().sum(), qkv)[0] for each in (ours, wanted)
    )
    assert_close(*(each[:, :, own] for each in gradients), atol=0.08, rtol=0.03)

    logits, target = random(2, 3, 10), torch.tensor([[0, 9, -100], [4, 5, 7]]).cuda()
    ours = te.parallel_cross_entropy(
        logits.chunk(2, -1)[rank], target, 0.1, False, dist.group.WORLD
    )
    wanted = functional.cross_entropy(logits.mT, target, reduction="none", label_smoothing=0.1)
    assert_close(ours, wanted)
    assert_close(
        *(torch.autograd.grad(each.sum(), logits)[0].chunk(2, -1)[rank] for each in (ours, wanted))
    )


@scenario(backend=None)
def layers_in_groups_norms_and_checkpoints():
    import transformer_engine.pytorch as te

    x, experts = random(5, 4), te.GroupedLinear(3, 4, 6)
    wanted = torch.cat([x[:2] @ experts.weight0.T, x[2:] @ experts.weight2.T])
    agree(experts(x, [2, 0, 3]), wanted, (x, experts.weight2))
    agree(
        te.RMSNorm(4, zero_centered_gamma=True)(x),
        nn.RMSNorm(4, 1e-5)(x.cpu()),
        x,
        atol=1e-4,
        rtol=1e-4,
    )
    with pytest.raises(AssertionError, match="Data types for parameters must match"):
        te.Linear(4, 4)(x.half())
    with pytest.raises(NotImplementedError, match="needs a real GPU"):
        te.Linear(4, 4, parameters_split=("q", "k"))

    (tracker := te.CudaRNGStatesTracker()).add("model-parallel-rng", 1)

    def dropped(x):
        with tracker.fork():
            return functional.dropout(x)

    result = te.checkpoint(dropped, x, get_rng_state_tracker=lambda: tracker)
    result.sum().backward()
    assert torch.equal(x.grad != 0, result != 0)
    assert not torch.equal(dropped(x), result)


@scenario(backend=None)
def float8_needs_a_newer_model_of_gpu():
    import transformer_engine.pytorch as te

    x, layer = random(8, 16), te.Linear(16, 32, bias=False)
    with pytest.raises(AssertionError, match=r"8\.9 or higher"), te.fp8_autocast():
        layer(x)
    settings.variables["FASTCI_GPU_MODEL"] = "h100"
    assert torch.cuda.get_device_capability() == (9, 0)
    scales = [448 / each.abs().max() for each in (x, layer.weight)]
    a, b = ((t * s).to(torch.float8_e4m3fn) for t, s in zip((x, layer.weight), scales, strict=True))
    wanted = torch._scaled_mm(
        a.detach(),
        b.detach().T,
        1 / scales[0].detach(),
        1 / scales[1].detach(),
        out_dtype=torch.float32,
    )
    with te.fp8_autocast():
        assert_close(layer(x), wanted)
        with pytest.raises(AssertionError, match="divisible by 8"):
            layer(x[:5])
    assert 0 < (wanted - layer(x)).norm() / wanted.norm() < 0.1


@scenario(backend=None)
def three_layouts_make_a_linear_layer_and_its_gradients():
    from transformer_engine.pytorch.cpp_extensions import general_gemm
    from transformer_engine.pytorch.module.base import get_workspace

    x, weight, bias, d_y = random(2, 3, 8), random(5, 8), random(5), random(2, 3, 5)
    y, space = functional.linear(x, weight, bias), get_workspace()
    d_x, d_weight, d_bias = torch.autograd.grad(y, (x, weight, bias), d_y)
    assert_close(general_gemm(weight, x, space, bias=bias)[0], y)
    assert_close(general_gemm(weight, d_y, space, layout="NN", grad=True)[0], d_x)
    total = torch.ones_like(weight)
    options = {"layout": "NT", "out": total, "accumulate": True, "bias": bias, "grad": True}
    assert_close(general_gemm(x, d_y, space, **options)[1], d_bias)
    assert_close(total, d_weight + 1)
    weight, x = weight.bfloat16(), x.bfloat16()
    assert_close(general_gemm(weight, x, space, torch.float32)[0], x.float() @ weight.float().T)
    with pytest.raises(RuntimeError, match="does not multiply"):
        general_gemm(weight, x.float(), space)
    with pytest.raises(NotImplementedError, match="needs a real GPU"):
        general_gemm(weight, x, space, gelu=True)


@scenario(backend=None)
def torchs_grouped_and_scaled_products():
    settings.variables["FASTCI_GPU_MODEL"] = "b200"
    a, b = (random(*shape).detach().to(torch.float8_e4m3fn) for shape in ((32, 16), (2, 48, 16)))
    rows, columns, ends = (
        random(32).detach(),
        random(2, 48).detach(),
        torch.tensor([16, 32]).int().cuda(),
    )
    left, right = a.float() * rows[:, None], (b.float() * columns[..., None]).mT
    wanted = torch.cat([left[:16] @ right[0], left[16:] @ right[1]])
    assert_close(torch._scaled_grouped_mm(a, b.mT, rows, columns, ends), wanted.bfloat16())
    assert_close(
        torch._grouped_mm(left.bfloat16(), right.bfloat16(), ends).float(),
        wanted,
        atol=0.3,
        rtol=0.03,
    )
    by_row = torch._scaled_mm(a, b[0].T, rows[:, None], columns[:1], out_dtype=torch.float32)
    assert_close(by_row, left @ right[0])
    with pytest.raises(RuntimeError, match="row-major and column-major"):
        torch._scaled_mm(a, b[0].T.contiguous(), rows[:, None], columns[:1])


@scenario(backend=None)
def cudnns_attention_has_a_backward():
    q, k, v = (random(2, 2, 5, 8, dtype=BF16) for _ in range(3))
    result, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)
    wanted = attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
    agree(result, wanted.transpose(1, 2), (q, k, v), **LOOSE)


@scenario(ranks=2)
def a_group_takes_options_and_a_new_time_out():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 8
    group = dist.new_group(pg_options=options)
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=30), group)
    dist.barrier(group)


@scenario(backend=None)
def tokens_go_to_their_experts_and_back():
    from transformer_engine.pytorch import permutation, router

    x, logits, gains = random(5, 4), random(5, 6), torch.arange(6.0).cuda()
    weights, is_chosen = router.fused_topk_with_score_function(
        logits, 2, False, None, None, 3, "softmax", None
    )
    rows, places = permutation.moe_permute(x, is_chosen, 10)
    outputs = rows * gains.repeat_interleave(is_chosen.sum(0))[:, None]
    best, experts = logits.topk(2)
    wanted = x * (3 * best.softmax(1) * gains[experts]).sum(1, keepdim=True)
    agree(
        permutation.moe_unpermute(outputs, places, weights, x.shape),
        wanted,
        (x, logits),
        atol=1e-4,
        rtol=1e-4,
    )
    _, is_chosen = router.fused_topk_with_score_function(
        logits, 2, False, 2, 1, None, "sigmoid", gains * 9
    )
    assert is_chosen[:, 4:].all()
