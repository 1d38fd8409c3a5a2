"""Runs a compiled graph op by op, and refuses only what Inductor's own code would.

The kernels that Inductor generates take more than ATen's, but some operators it leaves to ATen.
Its tables are slow to import, so they are asked only once ATen has refused.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from _fastci_devices import torch_private
from _fastci_devices.build import native


def rewrite(module: GraphModule) -> GraphModule:
    """A copy, as compiled autograd traces the original again."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) in ("aten", "prims"):
            node.target = _compiled(node.target)
    rewritten = GraphModule(module, graph)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            rewritten.add_module(name, rewrite(child))
    return rewritten


def _compiled(operator: Any) -> Callable[..., object]:
    def run(*arguments: object, **options: object) -> object:
        return _run(operator, *arguments, **options)

    return run


def _run(operator: Any, /, *arguments: object, **options: object) -> object:
    try:
        return operator(*arguments, **options)
    except (RuntimeError, UserWarning) as error:
        if type(error) not in (RuntimeError, NotImplementedError, UserWarning):  # no refusal
            raise
        refusal = error
    result = _run_as_generated(operator, *arguments, **options)
    if decompose := torch_private.inductor_decomposition(operator):
        with torch_private.intercepting(_run):  # for its refusals: its strides may differ
            if decompose(*arguments, **options) is not NotImplemented:
                return result
    if not torch_private.inductor_generates(operator):
        raise refusal
    return result


def _run_as_generated(operator: Any, /, *arguments: object, **options: object) -> object:
    before = native.library.fastci_set_generated(True)
    try:
        return operator(*arguments, **options)
    finally:
        native.library.fastci_set_generated(before)
