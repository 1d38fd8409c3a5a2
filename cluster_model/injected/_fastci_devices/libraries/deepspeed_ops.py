"""DeepSpeed's optimiser kernels, which it would build with nvcc on first use."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from _fastci_devices.libraries import multi_tensor, use

_is_decoupled: dict[int, bool] = {}  # by the number of a CPU Adam


def adapt(module: Any) -> None:
    build = module.OpBuilder.load

    @functools.wraps(build)
    def load(builder: Any, *arguments: object, **options: object) -> object:
        if builder.name not in _KERNELS or not isinstance(builder, module.CUDAOpBuilder):
            return build(builder, *arguments, **options)
        kernels = _KERNELS[builder.name].items()
        return SimpleNamespace(
            **{name: use.noting("DeepSpeed's optimisers", k) for name, k in kernels}
        )

    module.OpBuilder.load = load


def _create_adam(number: int, *settings: Any) -> None:
    _is_decoupled[number] = settings[5]


def _update_adam(
    number: int,
    step: int,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    corrects_bias: bool,
    weight: Any,
    gradient: Any,
    *moments: Any,
) -> None:
    flat = [each.view(-1) for each in (gradient.contiguous(), weight, *moments)]
    multi_tensor.adam_step(
        flat, rate, beta1, beta2, eps, step, _is_decoupled[number], corrects_bias, decay
    )


def _update_lion(
    _: int, step: int, rate: float, beta1: float, beta2: float, decay: float, *tensors: Any
) -> None:
    weight, gradient, moment = tensors
    multi_tensor.lion_step((gradient, weight, moment), rate, beta1, beta2, step, decay)


def _update_adagrad(
    _: int, _step: int, rate: float, eps: float, decay: float, *tensors: Any
) -> None:
    weight, gradient, squares = tensors
    decayed = gradient + decay * weight
    weight.sub_(rate * gradient / (squares.addcmul_(decayed, decayed).sqrt() + eps))


def _keep_nothing(*_: object) -> None:
    return None


def _lamb(weight: Any, copy: Any, first: Any, second: Any, gradient: Any, *settings: float) -> Any:
    """Returns the ratio of trust."""
    rate, beta1, beta2, most, least, eps, scale, step, eps_is_outside, corrects_bias, decay = (
        settings
    )
    if not weight.is_cuda:
        raise RuntimeError("p must be a CUDA tensor")
    gradient = gradient.to(first.dtype) / scale
    first.mul_(beta1).add_(gradient, alpha=1 - beta1)
    second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    update = (
        first / (second.sqrt() + eps if eps_is_outside else (second + eps).sqrt()) + decay * weight
    )
    sizes = weight.float().norm(), update.norm()
    trust = (sizes[0] / sizes[1]).clamp(least, most).where((sizes[0] > 0) & (sizes[1] > 0), 1)
    if corrects_bias:
        rate *= (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    weight.data.sub_(rate * trust * update)
    if copy.numel():
        copy.data.copy_(weight)
    return trust.reshape(1)


_KERNELS: dict[str, dict[str, Any]] = {
    "fused_adam": {"multi_tensor_adam": multi_tensor.adam},
    "fused_lion": {"multi_tensor_lion": multi_tensor.lion},
    "fused_lamb": {"lamb": _lamb},
    "cpu_adam": {
        "create_adam": _create_adam,
        "adam_update": _update_adam,
        "destroy_adam": _keep_nothing,
        "adam_rollback": lambda *_: use.lacks("rollback of Adam"),
    },
    "cpu_adagrad": {
        "create_adagrad": _keep_nothing,
        "adagrad_update": _update_adagrad,
        "destroy_adagrad": _keep_nothing,
    },
    "cpu_lion": {
        "create_lion": _keep_nothing,
        "lion_update": _update_lion,
        "destroy_lion": _keep_nothing,
    },
}
