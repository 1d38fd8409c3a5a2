"""FP8, emulated: the operands of a product are rounded to it, and multiplied in a wider type."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from _fastci_devices.libraries import use
from transformer_engine.common.recipe import DelayedScaling, Recipe

_KINDS = {448: torch.float8_e4m3fn, 57344: torch.float8_e5m2}


class FP8GlobalStateManager:
    FP8_ENABLED = FP8_CALIBRATION = False
    FP8_RECIPE: Recipe | None = None
    FP8_DISTRIBUTED_GROUP: object = None

    @classmethod
    def is_fp8_available(cls) -> tuple[bool, str]:
        return check_fp8_support()

    @classmethod
    def is_mxfp8_available(cls) -> tuple[bool, str]:
        return check_mxfp8_support()

    @classmethod
    def is_fp8_block_scaling_available(cls) -> tuple[bool, str]:
        return check_fp8_block_scaling_support()

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        return cls.FP8_ENABLED

    @classmethod
    def is_fp8_calibration(cls) -> bool:
        return cls.FP8_CALIBRATION

    @classmethod
    def with_fp8_parameters(cls) -> bool:
        return False

    @classmethod
    def get_fp8_recipe(cls) -> Recipe:
        return cls.FP8_RECIPE or DelayedScaling()

    @classmethod
    def get_fp8_group(cls) -> object:
        return cls.FP8_DISTRIBUTED_GROUP

    @classmethod
    def reset(cls) -> None:
        cls._set(False, False, None, None)

    @classmethod
    def _set(cls, is_on: bool, calibrates: bool, recipe: Recipe | None, group: object) -> None:
        cls.FP8_ENABLED, cls.FP8_CALIBRATION = is_on, calibrates
        cls.FP8_RECIPE, cls.FP8_DISTRIBUTED_GROUP = recipe, group


def check_fp8_support() -> tuple[bool, str]:
    return _needs((8, 9), "FP8")


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return _needs((9, 0), "FP8 block scaling")


def check_mxfp8_support() -> tuple[bool, str]:
    return _needs((10, 0), "MXFP8")


def active_recipe() -> Recipe | None:
    state = FP8GlobalStateManager
    return state.get_fp8_recipe() if state.is_fp8_enabled() else None


@contextmanager
def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: object = None,
    _graph: bool = False,
) -> Iterator[None]:
    if enabled:
        is_by_blocks = fp8_recipe and fp8_recipe.mxfp8()
        use.require(*(check_mxfp8_support if is_by_blocks else check_fp8_support)(), AssertionError)
    state = FP8GlobalStateManager
    before = state.FP8_ENABLED, state.FP8_CALIBRATION, state.FP8_RECIPE, state.FP8_DISTRIBUTED_GROUP
    state._set(enabled, calibrating, fp8_recipe, fp8_group)
    try:
        yield
    finally:
        state._set(*before)


@contextmanager
def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, **_: object
) -> Iterator[None]:
    use.refuse("Transformer Engine", parameters_in_fp8=enabled)
    yield


def rounded(tensor: Tensor, recipe: Recipe | None, is_gradient: bool = False) -> Tensor:
    if not recipe or not tensor.numel():
        return tensor
    most = recipe.fp8_format.value[is_gradient]
    largest = tensor.abs().max().float()
    scale = torch.where(largest > 0, most / largest, 1)
    narrow = (tensor.float() * scale).clamp(-most, most).to(_KINDS[int(most)])
    return (narrow.float() / scale).to(tensor.dtype)


def _needs(capability: tuple[int, int], feature: str) -> tuple[bool, str]:
    if torch.cuda.get_device_capability() >= capability:
        return True, ""
    least = ".".join(map(str, capability))
    return False, f"Device compute capability {least} or higher required for {feature} execution."
