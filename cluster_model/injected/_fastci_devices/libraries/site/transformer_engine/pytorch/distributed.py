"""Collectives of tensor parallelism, random states by name, and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from _fastci_devices.libraries import use
from transformer_engine.pytorch import fp8

_recomputation = [False, False]  # whether a checkpoint runs, and whether for the second time


def get_distributed_world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def get_distributed_rank(group: Any = None) -> int:
    return dist.get_rank(group)


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int
) -> None:
    vars(tensor).update(
        tensor_model_parallel=is_parallel, partition_dim=dim, partition_stride=stride
    )


def allreduce(inp: Tensor, tp_group: Any = None, async_op: bool = False) -> tuple[Tensor, Any]:
    if get_distributed_world_size(tp_group) == 1:
        return inp, None
    return inp, dist.all_reduce(inp, group=tp_group, async_op=async_op)


def gather_along_first_dim(
    inp: Tensor, process_group: Any, async_op: bool = False
) -> tuple[Tensor, Any]:
    if (size := get_distributed_world_size(process_group)) == 1:
        return inp, None
    whole = inp.new_empty(len(inp) * size, *inp.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, inp.contiguous(), process_group, async_op)


def reduce_scatter_along_first_dim(
    inp: Tensor, tp_group: Any, async_op: bool = False
) -> tuple[Tensor, Any]:
    if (size := get_distributed_world_size(tp_group)) == 1:
        return inp, None
    message = "First dimension of the tensor should be divisible by tensor parallel size"
    use.require(len(inp) % size == 0, message, AssertionError)
    part = inp.new_empty(len(inp) // size, *inp.shape[1:])
    return part, dist.reduce_scatter_tensor(
        part, inp.contiguous(), group=tp_group, async_op=async_op
    )


class CudaRNGStatesTracker:
    def __init__(self) -> None:
        self.states_: dict[str, Any] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Any]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Any]) -> None:
        self.states_ = states

    def add(self, name: str, seed: int) -> None:
        use.require(seed not in self.seeds_, f"seed {seed} already exists")
        use.require(name not in self.states_, f"cuda rng state {name} already exists")
        self.seeds_.add(seed)
        self.states_[name] = _generator().clone_state().manual_seed(seed)

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        use.require(name in self.states_, f"cuda rng state {name} is not added", KeyError)
        generator = _generator()
        before = generator.graphsafe_get_state()
        generator.graphsafe_set_state(self.states_[name])
        try:
            yield
        finally:
            generator.graphsafe_set_state(before)


def is_fp8_activation_recompute_enabled() -> bool:
    return _recomputation[0] and fp8.FP8GlobalStateManager.is_fp8_enabled()


def in_fp8_activation_recompute_phase() -> bool:
    return _recomputation[1]


@contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    before, _recomputation[:] = [*_recomputation], (activation_recompute, recompute_phase)
    try:
        yield
    finally:
        _recomputation[:] = before


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    use_reentrant: bool = True,
    context_fn: Callable[[], tuple[AbstractContextManager[Any], ...]] | None = None,
    **kwargs: Any,
) -> Any:
    """torch's, which also brings back the tracker's random states and the FP8 recipe."""
    use.note("transformer-engine")
    tracker, recipe = get_rng_state_tracker and get_rng_state_tracker(), fp8.active_recipe()
    states = _copied(tracker.get_states()) if tracker else {}
    contexts, runs = context_fn() if context_fn else (nullcontext(), nullcontext()), [0]

    def run(*inputs: object) -> object:
        is_again, runs[0] = runs[0] > 0, runs[0] + 1
        with ExitStack() as stack:
            stack.enter_context(contexts[is_again])
            stack.enter_context(fp8.fp8_autocast(bool(recipe), fp8_recipe=recipe))
            stack.enter_context(activation_recompute_forward(True, is_again))
            if tracker and is_again:
                stack.callback(tracker.set_states, tracker.get_states())
                tracker.set_states(_copied(states))
            return function(*inputs, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=use_reentrant)


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    return {n: s.clone() if isinstance(s, Tensor) else s.clone_state() for n, s in states.items()}


def _generator() -> torch.Generator:
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators[torch.cuda.current_device()]
