"""FusedAdam and FusedSGD, as apex and Transformer Engine have them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries import multi_tensor, use


class _Fused(torch.optim.Optimizer):
    library: str
    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


class FusedAdam(_Fused):
    """Its step is counted by group, and its moments are float32 whatever the weights are."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        use.require(not amsgrad, "FusedAdam does not support the AMSGrad variant.")
        self._kinds = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        self._kinds |= {"master_param": master_weight_dtype} if master_weights else {}
        is_scaled = not {*self._kinds.values()} <= {torch.float32, torch.bfloat16}
        use.refuse("FusedAdam", scaled_states=is_scaled)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none
        self.capturable, self.master_weights = capturable, master_weights
        self.use_decoupled_grad, self.store_param_remainders = use_decoupled_grad, False

    def initialize_state(self, param: Tensor, store_param_remainders: bool = False) -> None:
        for name, kind in self._kinds.items():
            start = param.detach() if name == "master_param" else torch.zeros_like(param)
            self.state[param][name] = start.to(kind, copy=True)

    def get_unscaled_state(self, param: Tensor, name: str) -> Tensor:
        state: Tensor = self.state[param][name]
        return state.float()

    def set_scaled_state(self, param: Tensor, name: str, values: Tensor) -> None:
        self.state[param][name] = values.to(param.device, self._kinds[name], copy=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would give each state its parameter's type."""
        super().load_state_dict(state_dict)
        saved = (number for group in state_dict["param_groups"] for number in group["params"])
        own = (param for group in self.param_groups for param in group["params"])
        for number, param in zip(saved, own, strict=True):
            for name, values in state_dict["state"].get(number, {}).items():
                if name in self._kinds:
                    self.set_scaled_state(param, name, values)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        use.note(self.library)
        loss = closure() if closure else None
        for group in (each for each in self.param_groups if each["params"]):
            if self.capturable:  # a graph's replay must see it grow
                zero = torch.zeros(1, dtype=torch.int32, device=group["params"][0].device)
                group.setdefault("step", zero).add_(1)
            else:
                group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if not self.state[param]:
                    self.initialize_state(param)
                gradient = (
                    getattr(param, "decoupled_grad", None)
                    if self.use_decoupled_grad
                    else param.grad
                )
                if gradient is not None:
                    self._update(group, param, gradient)
        return loss

    def _update(self, group: dict[str, Any], param: Tensor, gradient: Tensor) -> None:
        use.require(not gradient.is_sparse, "FusedAdam does not support sparse gradients.")
        tensors = gradient, param, *(self.state[param][name] for name in self._kinds)
        lists = [[getattr(each, "_local_tensor", each)] for each in tensors]
        beta1, beta2 = group["betas"]
        settings = group["step"], self.adam_w_mode, group["bias_correction"], group["weight_decay"]
        multi_tensor.adam(0, None, lists, group["lr"], beta1, beta2, group["eps"], *settings)


class FusedSGD(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        is_sound = not nesterov or (momentum > 0 and not dampening)
        use.require(
            is_sound, "Nesterov momentum requires a momentum and zero dampening", ValueError
        )
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        use.note(self.library)
        loss = closure() if closure else None
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                use.require(param.is_cuda, "expected input to be on cuda")
                decay, state = group["weight_decay"] * param.data, self.state[param]
                update = param.grad if self.wd_after_momentum else param.grad + decay
                if (momentum := state.get("momentum_buffer")) is None:
                    momentum = state["momentum_buffer"] = update.detach().clone()
                else:
                    momentum.mul_(group["momentum"]).add_(update, alpha=1 - group["dampening"])
                if group["momentum"]:
                    update = (
                        update + group["momentum"] * momentum if group["nesterov"] else momentum
                    )
                param.data.sub_(
                    group["lr"] * (update + decay if self.wd_after_momentum else update)
                )
        return loss
