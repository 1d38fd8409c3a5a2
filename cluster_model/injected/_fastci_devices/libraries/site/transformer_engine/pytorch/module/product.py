"""A linear layer's product, with the collectives of tensor and sequence parallelism around it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries import use
from transformer_engine.pytorch import distributed, fp8
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule, get_dummy_wgrad


def product(
    layer: TransformerEngineBaseModule,
    mode: str | None,
    inp: Tensor,
    weight: Tensor,
    is_first: bool | None,
) -> Tensor:
    """`is_first` says that `main_grad` is to be overwritten, and not added to."""
    use.require(inp.size(-1) == weight.size(1), "GEMM not possible", AssertionError)
    for each in (inp, weight) if fp8.active_recipe() else ():
        message = (
            "FP8 execution requires the product of all dimensions except the last to be divisible "
            f"by 8 and the last dimension to be divisible by 16, but got dims={[*each.shape]}"
        )
        use.require(each.shape[:-1].numel() % 8 == each.size(-1) % 16 == 0, message, AssertionError)
    mode = mode if layer.tp_size > 1 else None
    result: Tensor = _Product.apply(inp, weight, layer, mode, is_first)  # type: ignore[no-untyped-call]
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inp: Tensor, weight: Tensor, layer: Any, mode: str | None, is_first: bool | None
    ) -> Tensor:
        ctx.layer, ctx.mode, ctx.is_first, ctx.recipe = layer, mode, is_first, fp8.active_recipe()
        ctx.parameter = weight  # a saved tensor may come back without its attributes
        ctx.save_for_backward(inp, weight)
        inputs = fp8.rounded(_gathered(layer, inp) if mode == "column" else inp, ctx.recipe)
        result = torch.nn.functional.linear(inputs, fp8.rounded(weight.to(inp.dtype), ctx.recipe))
        # Megatron-LM frees an output in place, which a view would not allow.
        return (_reduced(layer, result) if mode == "row" else result).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inp, weight), layer, mode = ctx.saved_tensors, ctx.layer, ctx.mode
        d_result = _gathered(layer, gradients[0]) if mode == "row" else gradients[0]
        d_result, d_inp, d_weight = fp8.rounded(d_result, ctx.recipe, is_gradient=True), None, None
        if ctx.needs_input_grad[0]:
            d_inp = d_result @ fp8.rounded(weight.to(inp.dtype), ctx.recipe)
            d_inp = _reduced(layer, d_inp) if mode == "column" else d_inp
        if ctx.needs_input_grad[1]:
            inputs = fp8.rounded(_gathered(layer, inp) if mode == "column" else inp, ctx.recipe)
            operands = layer, ctx.parameter, inputs, d_result, ctx.is_first
            if layer.delayed_gradients is None:
                d_weight = _weight_gradient(*operands)
            else:
                layer.delayed_gradients.append(functools.partial(_set_gradient, *operands))
            if layer.fuse_wgrad_accumulation and hasattr(ctx.parameter, "grad_added_to_main_grad"):
                ctx.parameter.grad_added_to_main_grad = True
                d_weight = get_dummy_wgrad([*weight.shape], weight.dtype)
        return d_inp, d_weight, None, None, None


def _weight_gradient(
    layer: Any, weight: Any, inputs: Tensor, d_result: Tensor, is_first: bool | None
) -> Tensor | None:
    rows, columns = d_result.reshape(-1, weight.size(0)), inputs.reshape(-1, weight.size(1))
    gradient = rows.float().T @ columns.float()
    if not layer.fuse_wgrad_accumulation:
        return gradient.to(weight.dtype)
    total = weight.get_main_grad() if hasattr(weight, "__fsdp_param__") else weight.main_grad
    total.copy_(gradient) if is_first else total.add_(gradient)
    return None


def _set_gradient(layer: Any, weight: Tensor, *operands: Any) -> None:
    with torch.no_grad():
        if (gradient := _weight_gradient(layer, weight, *operands)) is not None:
            weight.grad = gradient


def _gathered(layer: Any, part: Tensor) -> Tensor:
    return (
        distributed.gather_along_first_dim(part, layer.tp_group)[0]
        if layer.sequence_parallel
        else part
    )


def _reduced(layer: Any, term: Tensor) -> Tensor:
    if layer.sequence_parallel:
        return distributed.reduce_scatter_along_first_dim(term, layer.tp_group)[0]
    return distributed.allreduce(term.contiguous(), layer.tp_group)[0]
