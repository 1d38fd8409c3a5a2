"""Kernels that the CPU has no counterpart of, against plain operators on the CPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from scenarios import scenario
from torch.cuda.jiterator import _create_jit_fn, _create_multi_output_jit_fn
from torch.testing import assert_close

aten = torch.ops.aten


def random(*shape, dtype=torch.half):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def starts(*positions):
    return torch.tensor(positions, dtype=torch.int32, device="cuda")


def mask(queries, keys, sees):
    return torch.tensor([[sees(row, column) for column in range(keys)] for row in range(queries)])


def plain_attention(query, key, value, mask=None, **options):
    """With positions before heads."""
    operands = (each.transpose(-2, -3) for each in (query, key, value))
    result = F.scaled_dot_product_attention(*operands, mask, enable_gqa=True, **options)
    return result.transpose(-2, -3)


def assert_same_with_gradients(result, reference, operands):
    on_cpu = [each.detach().cpu().double().requires_grad_() for each in operands]
    expected, weights = reference(*on_cpu), torch.randn_like(result)
    found = [result, *torch.autograd.grad(result, operands, weights)]
    wanted = [expected, *torch.autograd.grad(expected, on_cpu, weights.cpu().double())]
    tolerance = 5e-3 if result.dtype == torch.half else 1e-5
    assert_close(found, [each.to(result) for each in wanted], rtol=tolerance, atol=tolerance)


@scenario(backend=None)
def flash_attention_aligns_its_window_with_the_last_key():
    torch.manual_seed(0)
    for keys, is_causal, options, sees in [
        (5, False, {}, lambda row, column: True),
        (5, True, {}, lambda row, column: column <= row + 2),
        (2, True, {}, lambda row, column: column < row),  # the first query sees nothing
        (5, False, {"window_size_left": 1, "window_size_right": 1}, lambda r, c: 1 <= c - r <= 3),
    ]:
        operands = random(2, 3, 4, 8), random(2, keys, 2, 8), random(2, keys, 2, 8)
        with torch.autocast("cuda", torch.bfloat16):  # must not reach inside the kernel
            result, *_ = aten._flash_attention_forward(
                *operands, None, None, 3, keys, 0, is_causal, False, scale=0.5, **options
            )
        reference = functools.partial(plain_attention, mask=mask(3, keys, sees), scale=0.5)
        assert_same_with_gradients(result, reference, operands)


@scenario(backend=None)
def efficient_attention_takes_a_bias_and_either_diagonal():
    torch.manual_seed(0)
    for mask_type, window, sees in [
        (0, None, lambda row, column: True),
        (1, None, lambda row, column: column <= row),
        (2, None, lambda row, column: column <= row + 1),
        (2, 2, lambda row, column: row <= column <= row + 1),
    ]:
        shapes = (2, 3, 2, 4), (2, 4, 2, 4), (2, 4, 2, 8), (2, 2, 3, 4)
        operands = [random(*shape, dtype=torch.float) for shape in shapes]
        result, *_ = aten._efficient_attention_forward(
            *operands, None, None, None, None, 0, mask_type, True, window_size=window
        )

        def reference(*given, visible=mask(3, 4, sees)):  # noqa: B008
            return plain_attention(*given[:3], given[3].masked_fill(~visible, -torch.inf))

        if window:  # torch's autograd does not hand the window to the backward kernel
            assert_close(result.cpu(), reference(*(each.cpu() for each in operands)))
        else:
            assert_same_with_gradients(result, reference, operands)


@scenario(backend=None)
def packed_sequences_see_only_themselves():
    torch.manual_seed(0)
    operands, bounds = [random(5, 2, 8) for _ in range(3)], [starts(0, 2, 2, 5)] * 2
    visible = mask(5, 5, lambda row, column: column <= row and (row < 2) == (column < 2))
    batched = [each[None] for each in operands]
    for result in (
        aten._flash_attention_forward(*operands, *bounds, 3, 3, 0, True, False)[0],
        aten._efficient_attention_forward(*batched, None, *bounds, 3, 3, 0, 1, True)[0][0],
    ):
        reference = functools.partial(plain_attention, mask=visible)
        assert_same_with_gradients(result, reference, operands)


@scenario(backend=None)
def attention_drops_the_same_weights_in_backward():
    torch.manual_seed(0)
    for attend in (
        lambda *given: aten._scaled_dot_product_flash_attention(*given, 0.25)[0],
        lambda *given: aten._scaled_dot_product_efficient_attention(*given, None, True, 0.25)[0],
    ):
        identity = torch.eye(16).to("cuda", torch.half).repeat(1, 2, 1, 1).requires_grad_()
        operands = random(1, 2, 16, 16), random(1, 2, 16, 16), identity
        result = attend(*operands)  # with these values, the weights themselves
        kept = result.cpu() != 0
        assert 0.65 < kept.float().mean() < 0.85
        assert not torch.equal(attend(*operands), result)

        def reference(query, key, value, kept=kept):
            return ((query @ key.mT / 4).softmax(3) * kept / 0.75) @ value

        assert_same_with_gradients(result, reference, operands)


@scenario(backend=None)
def attention_to_blocks_of_keys_merges_as_in_a_ring():
    torch.manual_seed(0)
    query, key, value, d_result = (random(1, 2, 4, 8).detach() for _ in range(4))
    blocks = list(zip(key.chunk(2, 2), value.chunk(2, 2), strict=True))
    parts = [aten._scaled_dot_product_flash_attention(query, *block) for block in blocks]
    totals = torch.logaddexp(parts[0][1], parts[1][1])
    result = sum(part[0] * (part[1] - totals).exp()[..., None] for part in parts).half()
    d_query = sum(
        aten._scaled_dot_product_flash_attention_backward(
            d_result, query, *block, result, totals, *part[2:6], 0, False, *part[6:8]
        )[0]
        for block, part in zip(blocks, parts, strict=True)
    )
    expected = F.scaled_dot_product_attention(query.requires_grad_(), key, value)
    expected.backward(d_result)
    assert_close([result, d_query], [expected, query.grad], rtol=5e-3, atol=5e-3)


@scenario(backend=None)
def fused_attention_refuses_what_it_cannot_do():
    for data, words in [
        (random(1, 1, 2, 8).float(), "only support fp16 and bf16"),
        (random(1, 1, 2, 4), "multiple of 8"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            aten._scaled_dot_product_flash_attention(data, data, data)
    data = [random(1, 2, 1, 8)] * 3
    with pytest.raises(NotImplementedError, match=r"needs a real GPU.*alibi_slopes"):
        aten._flash_attention_forward(
            *data, None, None, 2, 2, 0, False, False, alibi_slopes=torch.ones(1).cuda()
        )


@scenario(backend=None)
def a_jiterator_broadcasts_promotes_and_computes_halves_in_float():
    code = """template <typename T> T wave(T x) { return ::sin(x); }
    template <typename T> T f(T x, T y, T top) { return ::min(top, wave(x) * 1e6f * y / 1e6f); }"""
    kernel = _create_jit_fn(code, top=0.0)
    left, right = random(3, 2).t(), torch.arange(3).cuda()
    for other in right, torch.tensor(2.0, dtype=torch.double).cuda():
        result = kernel(left, other, top=0.5)
        assert_close(result, (left.float().sin() * other).clamp(max=0.5).half())
        assert not result.requires_grad
    with pytest.raises(RuntimeError, match="same device"):
        kernel(left, right.cpu())


@scenario(backend=None)
def a_jiterator_returns_by_reference():
    code = "template <typename T> void f(T x, T by, T& q, T& r) { q = x / by; r = x % by; }"
    numbers = torch.tensor([7, (1 << 60) + 1]).cuda()
    assert_close(_create_multi_output_jit_fn(code, 2, by=3)(numbers), (numbers // 3, numbers % 3))


@scenario(backend=None)
def a_jiterator_with_an_intrinsic_needs_a_real_gpu():
    kernel = _create_jit_fn("template <typename T> T f(T x) { return __shfl_sync(1, x, 0); }")
    with pytest.raises(NotImplementedError, match=r"(?s)needs a real GPU.*__shfl_sync"):
        kernel(random(2))
