"""While faults are armed, lets the hub fire one before each step and each operation."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from _fastci_devices import settings, torch_private
from _fastci_devices.cuda import runtime
from _fastci_devices.distributed import world
from _fastci_devices.hub.connection import clock


@dataclass
class _Pace:
    is_hooked: bool = False
    slowdown: float = 1.0
    counted: float = 0.0  # the process's CPU time, as far as it is in `busy`
    busy: float = 0.0  # in this step, with the slowdown


_pace = _Pace()


def before_operation(joined: world.World, gpu: int) -> None:
    if _is_armed():
        watch_steps()
        _report(joined, gpu, is_step=False)


def watch_steps() -> None:
    if not _pace.is_hooked and _is_armed():
        _pace.is_hooked, _pace.counted = True, clock.cpu()
        torch_private.hide_from_dynamo(_before_step)
        register_optimizer_step_pre_hook(_before_step)


def _is_armed() -> bool:
    return os.access(f"{settings.NOTES}/armed", os.F_OK)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if world.joined and _is_armed():
        devices = (p.device for group in optimizer.param_groups for p in group["params"])
        own = (device.index for device in devices if device.type == "cuda")
        _report(
            world.joined[0], runtime.visible()[next(own, torch.cuda.current_device())], is_step=True
        )


def _report(joined: world.World, gpu: int, *, is_step: bool) -> None:
    spent = max(clock.cpu() - _pace.counted, 0)  # a fork's clock starts again
    clock.sleep(spent * (_pace.slowdown - 1))
    _pace.busy += spent * _pace.slowdown
    _pace.slowdown = joined.report_step(gpu, _pace.busy if is_step else None)
    _pace.counted, _pace.busy = clock.cpu(), 0.0 if is_step else _pace.busy
