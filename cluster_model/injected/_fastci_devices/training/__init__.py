"""The training checks: what goes wrong in a job that raises nothing and hangs nowhere.

The compiled kernels find races and garbage. This package watches backward passes and optimiser
steps. It keeps no reference to a tensor, so what a program frees is freed.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _fastci_devices import torch_private
from _fastci_devices.build import native
from _fastci_devices.cuda import runtime
from _fastci_devices.distributed import lifecycle
from _fastci_devices.hub import frames, launchers
from _fastci_devices.training import findings, parameters, seeds
from _fastci_devices.training.loop import Loop

_loop: Loop | None = None  # of the test in hand, once it has used a GPU
_lock = threading.RLock()


def install() -> None:
    native.library.fastci_check_training(True)
    findings.install()
    parameters.install()
    native.serve("host_wait() -> ()", _on_host_wait)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch_private.around_backward(_around_backward)
    for function in _before_step, _after_step, _around_backward:
        torch_private.hide_from_dynamo(function)
    runtime.on_use.append(_note_gpu)
    runtime.on_start.append(_seed_if_rank_is_known)
    lifecycle.after_joining.append(_seed)
    lifecycle.before_leaving.append(finish)
    os.register_at_fork(after_in_child=_disown)
    seed_launched_script()


def seed_launched_script() -> None:
    """As it imports torch, since it may make its model before it joins a group."""
    if seeds.is_launched_by_test():
        _seed()


def _seed_if_rank_is_known() -> None:
    if launchers.worker() or not multiprocessing.parent_process():
        _seed()


def _seed() -> None:
    runtime.map_meter()
    with torch_private.plain_tensors():
        seeds.give_seed(findings.rank)


def _note_gpu(gpu: int) -> None:
    global _loop
    with _lock:
        _loop = _current() or Loop(native.library.fastci_test())
        _loop.note_gpu(gpu, frames.here())


def finish() -> None:
    """At the end of a test, of a job or of this process."""
    global _loop
    with _lock:
        if _current():
            _tell(Loop.finish)
        _loop = None
        findings.forget()
        native.library.fastci_forget_use()


def _current() -> Loop | None:
    return _loop if _loop and _loop.test == native.library.fastci_test() else None


def _tell(event: Callable[..., None], *details: object) -> None:
    with _lock, torch_private.plain_tensors():
        if (loop := _current()) and not loop.is_lost:
            try:
                event(loop, *details)
            except Exception as error:  # an optimiser or a tensor of a kind that is not known here
                loop.give_up(error)


def _before_step(optimizer: torch.optim.Optimizer, arguments: Any, options: Any) -> None:
    if not torch.compiler.is_compiling():
        has_closure = any(map(callable, (*arguments[1:], *options.values())))
        _tell(Loop.before_step, optimizer, has_closure)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell(Loop.after_step, optimizer)


def _around_backward(run: Callable[[], object], roots: tuple[object, ...]) -> object:
    leaves: list[torch.Tensor] = []
    _tell(Loop.before_backward, roots, leaves)
    tell_end = functools.partial(_tell, Loop.after_backward, roots)
    try:
        result = run()
    except BaseException:
        tell_end(None)
        raise
    tell_end(leaves)
    return result


def _on_host_wait() -> None:
    if loop := _current():
        loop.waits.note(frames.here())


def _disown() -> None:
    global _loop, _lock
    _loop, _lock = None, threading.RLock()
    findings.forget()
