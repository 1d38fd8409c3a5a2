"""Moves a collective's data along ForestColl's trees, by sends and receives through the hub.

A thread stands in for NCCL's kernel, so the data moves whether or not the hosts wait for it.
"""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import torch
from torch import Tensor

from _fastci_devices import settings
from _fastci_devices.distributed import payload

_COLLECTIVES = "all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"

# Makes calls together, each from its blobs and fields, and returns the buffers that each received.
Relay = Callable[[Sequence[tuple[list[bytes], dict[str, Any]]]], list[dict[int, bytes]]]


def can_carry(name: str, size: int, tensors: list[Tensor]) -> bool:
    """Schedules are for equal shares."""
    is_even = len({tensor.numel() for tensor in tensors}) == 1
    return bool(settings.EXECUTOR) and name in _COLLECTIVES and size > 1 and is_even


@dataclass
class Tree:
    relay: Relay
    call: dict[str, Any]  # the collective, under a group name that no other has
    rank: int  # in the world
    inputs: list[Tensor]
    outputs: list[Tensor]
    reduction: str | None
    factor: float | None
    _result: Future[Tensor] = field(default_factory=Future)

    def start(self) -> None:
        data = torch.cat([payload.on_host(each, self.factor).view(-1) for each in self.inputs])
        threading.Thread(target=self._run, args=[data], daemon=True).start()

    def finish(self) -> None:
        result = self._result.result()
        for output, part in zip(
            self.outputs, result.tensor_split(len(self.outputs) or 1), strict=False
        ):
            payload.fill(output, part)

    def _run(self, data: Tensor) -> None:
        try:
            (buffers,) = self.relay([([], self.call)])
            place = self.call["members"].index(self.rank)
            run = _executor()(
                json.loads(buffers[self.rank]), rank=place, exchange=self._exchange
            ).run
            operation = (self.reduction or "sum").lower().removeprefix("premul_")
            self._result.set_result(run(data, operation))
        except Exception as error:
            self._result.set_exception(error)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        members, group = self.call["members"], self.call["group"]
        calls: list[tuple[list[bytes], dict[str, Any]]] = []
        for peer in (members[place] for place in receives):
            calls.append(([], {"name": "recv", "group": group, "members": [peer, self.rank]}))
        for peer, tensor in ((members[place], tensor) for place, tensor in sends.items()):
            send = {"name": "send", "group": group, "members": [self.rank, peer]}
            buffer = payload.pack(tensor, None, [peer])
            calls.append(([buffer], send | {"buffers": {peer: 0}, "bytes": tensor.nbytes}))
        for (place, tensor), buffers in zip(receives.items(), self.relay(calls), strict=False):
            payload.unpack([payload.receive(buffers[members[place]], self.rank)], None, tensor)


@functools.cache
def _executor() -> Any:
    specification: Any = spec_from_file_location("_fastci_executor", settings.EXECUTOR)
    module = module_from_spec(specification)
    specification.loader.exec_module(module)
    return module.Executor
