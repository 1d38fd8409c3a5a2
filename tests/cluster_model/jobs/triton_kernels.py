"""Triton's kernels, each against what torch computes."""

import os

import pytest
import torch
import triton
import triton.language as tl
from scenarios import scenario
from torch.testing import assert_close
from triton.language.extra.libdevice import rsqrt
from triton.language.math import exp


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda").to(dtype)


@triton.jit
def combine(a, b, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(a + at, mask=at < n), tl.load(b + at, mask=at < n)
    tl.store(out + at, tl.where(x < y, x * y - x, -x), mask=at >= 0 and not at >= n)


@triton.jit
def convert(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))  # out of bounds


@scenario(backend=None)
def bfloat16_is_computed_with_and_rounded_as_on_a_gpu():
    a, b, out = (random(100, dtype=torch.bfloat16) for _ in range(3))
    combine[(4,)](a, b, out, 100, BLOCK=32, num_warps=2)
    assert torch.equal(out, torch.where(a < b, a * b - a, -a))
    every_half = torch.arange(1 << 16, device="cuda").short().view(torch.float16).float()
    for kind in torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
        narrow, most = torch.empty_like(every_half, dtype=kind), torch.finfo(kind).max
        convert[(1,)](every_half, narrow, BLOCK=1 << 16)
        wanted = every_half if kind == torch.bfloat16 else every_half.clamp(-most, most)
        assert_close(narrow.float(), wanted.to(kind).float(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def mean_square(x, n):
    return (x * x).sum() / n


@triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["n"])})
@triton.jit
def normalise(source, target, totals, rows, n, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x = tl.load(source + row.to(tl.int64) * n + at, mask=at < n, other=0)
        scaled = x * rsqrt(mean_square(x.to(tl.float32), n) + eps.to(tl.float32))
        tl.store(target + row * n + at, exp(max(scaled, 0.0)), mask=at < n)
        tl.atomic_add(totals + at, x, mask=at < n)


@scenario(backend=None)
def helpers_loops_atomics_and_libdevice_work():
    x = random(5, 12, dtype=torch.bfloat16)
    result, totals = torch.empty_like(x), x.new_zeros(12)
    compiled = normalise[(2,)](x, result, totals, 5, 12, 1e-5)
    assert_close(result, torch.rms_norm(x.float(), [12], eps=1e-5).relu().exp().bfloat16())
    assert_close(totals, x.sum(0), atol=0.05, rtol=0.02)
    assert compiled.n_regs > 0
    assert "np" not in globals()
    assert "TRITON_INTERPRET" not in os.environ


@triton.autotune(
    [triton.Config({"K": 8}), triton.Config({"K": 16}), triton.Config({"K": 32})],
    key=["k"],
    prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]},
)
@triton.jit
def multiply(a, b, out, k, K: tl.constexpr):
    side, inner, total = tl.arange(0, 16), tl.arange(0, K), tl.zeros((16, 16), tl.float32)
    for start in tl.range(0, k, K):
        left = tl.load(a + side[:, None] * k + start + inner[None, :])
        total += tl.dot(left, tl.load(b + (start + inner[:, None]) * 16 + side[None, :]))
    tl.store(out + side[:, None] * 16 + side[None, :], total)


@scenario(backend=None)
def a_tuned_product_takes_the_first_configuration_left():
    a, b, out = (
        random(16, 64, dtype=torch.bfloat16),
        random(64, 16, dtype=torch.bfloat16),
        random(16, 16),
    )
    multiply[(1,)](a, b, out, 64)
    assert_close(out, a.float() @ b.float())
    assert multiply.best_config.kwargs == {"K": 16}
    driver = triton.runtime.driver.active
    assert driver.get_current_target().arch == 80
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 108


@scenario(backend=None)
def a_launch_refuses_what_a_real_one_does():
    x = random(8)
    with pytest.raises(ValueError, match=r"Pointer argument \(at 1\).*cpu tensor"):
        convert[(1,)](x, x.cpu(), BLOCK=8)
    with pytest.raises(ValueError, match="power of 2"):
        convert[(1,)](x, x, BLOCK=6)
    with pytest.raises(KeyError, match="BLOCKS"):
        convert[(1,)](x, x, BLOCK=8, BLOCKS=2)
    with pytest.raises(RuntimeError, match="invalid argument"):
        convert[(1, 1 << 16)](x, x, BLOCK=8)


@scenario(backend=None)
def a_launch_is_part_of_a_graph_and_of_compiled_code():
    x, y = random(8), torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        convert[(1,)](x, y, BLOCK=8)
    assert not y.any()
    graph.replay()
    assert torch.equal(x, y)

    @torch.compile(backend="eager")
    def doubled(x):
        convert[(1,)](x * 2, y := torch.empty_like(x), BLOCK=8)
        return y + 1

    assert_close(doubled(x), x * 2 + 1)


@scenario(backend=None)
def a_store_is_out_of_bounds():
    source, target = random(16), torch.zeros(12, device="cuda")
    convert[(2,)](source, target, BLOCK=8)
    assert torch.equal(target, source[:12])


@scenario(backend=None)
def a_kernel_races_with_another_stream():
    x, y = random(8).cpu().cuda(), torch.zeros(8).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        convert[(1,)](x, y, BLOCK=8)
    y.sum()
