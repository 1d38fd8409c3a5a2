"""DeepSpeed's fused optimisers, which it would build with nvcc on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any


def adapt(module: Any) -> None:
    build = module.OpBuilder.load

    @functools.wraps(build)
    def load(builder: Any, *arguments: object, **options: object) -> object:
        if builder.name in _KERNELS and isinstance(builder, module.CUDAOpBuilder):
            name, kernel = _KERNELS[builder.name]
            return SimpleNamespace(**{name: functools.partial(_call, kernel)})
        return build(builder, *arguments, **options)

    module.OpBuilder.load = load


def _call(kernel: str | Callable[..., object], *arguments: object) -> object:
    import_module("_fastci_devices.libraries.use").note("DeepSpeed's fused optimisers")
    if isinstance(kernel, str):
        return getattr(import_module("_fastci_devices.libraries.multi_tensor"), kernel)(*arguments)
    return kernel(*arguments)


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
    weight.sub_(rate * trust * update)
    if copy.numel():
        copy.copy_(weight)
    return trust.reshape(1)


_KERNELS: dict[str, tuple[str, str | Callable[..., object]]] = {
    "fused_adam": ("multi_tensor_adam", "adam"),
    "fused_lion": ("multi_tensor_lion", "lion"),
    "fused_lamb": ("lamb", _lamb),
}
