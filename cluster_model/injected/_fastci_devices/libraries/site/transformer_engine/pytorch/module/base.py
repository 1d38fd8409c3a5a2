"""What the layers have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from _fastci_devices.libraries import use
from transformer_engine.pytorch import distributed, fp8

# They change only how a GPU overlaps or orders the work.
_FOR_SPEED = (
    "ub_",
    "name",
    "symmetric_ar_type",
    "seq_length",
    "micro_batch_size",
    "save_original_input",
)


def get_dummy_wgrad(shape: list[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """For a weight whose gradient went to `main_grad`, so that its hooks still run."""
    return torch.zeros(shape, dtype=dtype, device="cuda")


def get_workspace() -> Tensor:
    """cuBLAS's, of which no product here makes use."""
    return torch.empty(0, dtype=torch.uint8, device="cuda")


def initialize_ub(*_: object, **__: object) -> None:
    """Communication is not overlapped here, so it needs no buffers."""


destroy_ub = initialize_ub


class TransformerEngineBaseModule(nn.Module):
    def __init__(
        self,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Any = "cuda",
        **others: object,
    ) -> None:
        super().__init__()
        use.refuse(
            "Transformer Engine",
            **{n: v for n, v in others.items() if not n.startswith(_FOR_SPEED)},
        )
        self.tp_group, self.tp_group_initialized = tp_group, tp_group is not None or tp_size == 1
        self.tp_size = (
            tp_size if tp_group is None else distributed.get_distributed_world_size(tp_group)
        )
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delayed_gradients: list[Callable[[], None]] | None = (
            [] if delay_wgrad_compute else None
        )
        self.fp8 = self.fp8_calibration = self.primary_weights_in_fp8 = False
        self.fp8_meta: dict[str, Any] = {"fp8_checkpoint": False}
        self._placing: dict[str, Any] = {"dtype": params_dtype, "device": device}
        self._starts: dict[str, tuple[Callable[[Tensor], object], bool]] = {}

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group, self.tp_group_initialized = tp_group, True

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        self.fp8 = fp8.FP8GlobalStateManager.is_fp8_enabled()

    def get_extra_state(self) -> Tensor:
        """Scales are computed afresh, so there is no history to save."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        return None

    def reset_parameters(self, defer_init: bool = False) -> None:
        for name in () if defer_init else self._starts:
            if (old := getattr(self, name)).is_meta:
                setattr(self, name, nn.Parameter(torch.empty_like(old, device="cuda")))
                vars(getattr(self, name)).update(vars(old))
            self._start(name)

    def backward_dw(self) -> None:
        if self.delayed_gradients:
            self.delayed_gradients.pop(0)()

    def add_parameter(
        self,
        name: str,
        shape: tuple[int, ...],
        start: Callable[[Tensor], object],
        is_random: bool = False,
    ) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(shape, **self._placing))
        self.register_parameter(name, parameter)
        self._starts[name] = start, is_random
        if not parameter.is_meta:
            self._start(name)
        return parameter

    def prepared(self, inp: Tensor) -> Tensor:
        """In the type that the layer computes in."""
        use.note("transformer-engine")
        use.require(inp.is_cuda, "TransformerEngine needs CUDA.", AssertionError)
        use.require(self.tp_group_initialized, "TP group not initialized.", AssertionError)
        self.init_fp8_metadata()
        if torch.is_autocast_enabled("cuda"):
            return inp.to(torch.get_autocast_dtype("cuda"))
        for name, parameter in self.named_parameters():
            message = (
                "Data types for parameters must match when outside of autocasted region. "
                f" Found input dtype: {inp.dtype} and {name!r} dtype: {parameter.dtype}"
            )
            use.require(parameter.dtype == inp.dtype, message, AssertionError)
        return inp

    def _start(self, name: str) -> None:
        (start, is_random), forked = self._starts[name], nullcontext()
        if is_random and self.get_rng_state_tracker:
            forked = self.get_rng_state_tracker().fork(*filter(None, [self.rng_tracker_name]))
        with forked, torch.no_grad():
            start(getattr(self, name))
