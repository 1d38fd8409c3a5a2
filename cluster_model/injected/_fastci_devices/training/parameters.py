"""Finds a job's parameters, their names, and what the compiled part knows of their values."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from _fastci_devices import torch_private
from _fastci_devices.build import native

SKETCH_BYTES = 48  # of the `Sketch` in csrc/sketch.h
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def install() -> None:
    torch_private.hide_from_dynamo(_note_module)
    nn.modules.module.register_module_module_registration_hook(_note_module)
    nn.modules.module.register_module_parameter_registration_hook(_note_module)


def of_optimizer(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def leaves_under(roots: Iterable[object]) -> list[Tensor]:
    """The tensors that a backward pass from these gives a gradient."""
    first = (
        root.grad_fn if isinstance(root, Tensor) else getattr(root, "node", None) for root in roots
    )
    nodes: list[Any] = [node for node in first if node]
    seen = set(nodes)
    leaves = []
    for node in nodes:
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            leaves.append(node.variable)
        for below, _ in edges:
            if below is not None and below not in seen:
                seen.add(below)
                nodes.append(below)
    return leaves


def in_modules() -> dict[int, tuple[str, Tensor]]:
    """By id, with the name that each has in its outermost module."""
    modules = list(_modules.values())
    inner = {id(child) for each in modules for child in vars(each).get("_modules", {}).values()}
    found: dict[int, tuple[str, Tensor]] = {}
    for root in (each for each in modules if id(each) not in inner):
        # Many a script has layers side by side, each with a `weight`.
        prefix = "" if vars(root).get("_modules") else f"{type(root).__name__}."
        for name, parameter in _named(root, prefix, set()):
            found.setdefault(id(parameter), (name, parameter))
    return found


def gradients(tensors: Iterable[Tensor]) -> list[Tensor | None]:
    return [each.grad if each.is_leaf else None for each in tensors]


def addresses(tensors: Sequence[Tensor | None]) -> tuple[ctypes.Array[ctypes.c_void_p], int]:
    """As the functions of csrc/training.h take them."""
    found = (None if each is None else torch_private.local_address(each) for each in tensors)
    return (ctypes.c_void_p * len(tensors))(*found), len(tensors)


def sketches(tensors: Sequence[Tensor | None]) -> bytes:
    buffer = ctypes.create_string_buffer(SKETCH_BYTES * len(tensors))
    native.library.fastci_sketch(*addresses(tensors), buffer)
    return buffer.raw


def _note_module(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _modules[id(module)] = module


def _named(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters` may be the project's own code."""
    seen.add(id(module))
    for name, parameter in vars(module).get("_parameters", {}).items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None and id(child) not in seen:
            yield from _named(child, prefix if name in _WRAPPERS else f"{prefix}{name}.", seen)
