"""One test's training loop in this process: tells its steps apart, and samples some for the hub.

A step is all from one optimiser's step to the backward pass after the next, so it may hold several
passes and several optimisers.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary, ref

from torch import Size, Tensor, nn
from torch.optim import Optimizer

from _fastci_devices.build import native
from _fastci_devices.hub import connection, frames
from _fastci_devices.training import findings, parameters
from _fastci_devices.training.updates import Updates

_FIRST_STEPS = 12
_LAST_STEP = attrgetter("last_step")
_MOST_WAITS, _KERNELS_TO_LOCATE = 5000, 5000


def is_sampled(step: int) -> bool:
    """The first ones, and then 16, 24, 32, 48 and so on."""
    return step <= _FIRST_STEPS or step // (step & -step) <= 3


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    found = (p for each in optimizers for p in parameters.of_optimizer(each))
    return list({id(each): each for each in found}.values())


class HostWaits:
    """By line, from the first backward pass to the last of the first steps."""

    def __init__(self) -> None:
        self.counted: Counter[str] = Counter()
        self._pending: Counter[str] = Counter()

    def note(self, line: str | None) -> None:
        self._pending[line or ""] += 1
        if self._pending.total() + self.counted.total() > _MOST_WAITS:
            native.library.fastci_count_host_waits(False)

    def end_step(self, step: int) -> None:
        self.counted += self._pending
        self._pending.clear()
        if step == _FIRST_STEPS:
            native.library.fastci_count_host_waits(False)


class _Begun(NamedTuple):
    """An optimiser's step."""

    weights: bytes
    gradients: tuple[bytes, list[bool]] | None  # a closure is yet to compute them


@dataclass
class _Turns:
    """Of one optimiser, which may since have been freed."""

    optimizer: ref[Optimizer]
    layout: set[tuple[str, Size]]  # by which FastCI tells parameters apart
    last_step: int = 0


class Loop:
    def __init__(self, test: int) -> None:
        self.test, self.is_lost, self.waits = test, False, HostWaits()
        self._name, self._rank, self._updates = (
            f"{os.getpid()} {connection.clock.now()}",
            findings.rank(),
            Updates(),
        )
        self._step, self._passes, self._passes_in_step = 1, 0, 0
        self._leaves: list[list[Tensor]] = []  # of each pass that is running
        self._optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._turns: list[_Turns] = []
        self._turns_of: dict[int, _Turns] = {}
        self._begun: dict[int, _Begun] = {}
        self._ended: set[int] = set()  # the optimisers that have had their turn in this step
        self._unstepped: set[int] = set()  # leaves that were sampled
        self._names: dict[tuple[int, ...], list[str]] = {}
        self._loss: float | None = None
        self._loss_line: str | None = None
        self._gpus: dict[int, str | None] = {}
        self._memory: list[int] = []
        self._growth_step = 0  # in which the lines that allocate were noted
        native.library.fastci_count_host_waits(False)

    def note_gpu(self, gpu: int, line: str | None) -> None:
        self._gpus.setdefault(gpu, line)

    def before_backward(self, roots: Sequence[object], leaves: list[Tensor]) -> None:
        if not self._leaves:
            if self._ended:
                self._end_step()
            self._passes, self._passes_in_step = self._passes + 1, self._passes_in_step + 1
            if self._passes == 1:
                native.library.fastci_count_host_waits(True)
        self._leaves.append(leaves)
        if self._is_pass_sampled():  # a checkpoint's own pass is part of the one around it
            self._leaves[0] += parameters.leaves_under(roots)

    def after_backward(self, roots: Sequence[object], leaves: list[Tensor] | None) -> None:
        """With no leaves, it has raised."""
        del self._leaves[-1:]
        if self._leaves or leaves is None or not is_sampled(self._step):
            return
        if len(roots) == 1 and isinstance(loss := roots[0], Tensor) and loss.numel() == 1:
            value = native.library.fastci_value(parameters.addresses([loss])[0][0])
            self._loss, self._loss_line = (self._loss or 0) + value, frames.here()
        if self._ended or not self._is_pass_sampled():  # an optimiser has stepped within it
            return
        self._updates.after_pass(leaves, self._optimised())
        has_no_optimizer = not self._updates.stepped
        if has_no_optimizer:
            self.waits.end_step(self._passes)
        if has_no_optimizer or self._passes_in_step == 1:
            distinct = {id(each): each for each in leaves if id(each) not in self._updates.stepped}
            others: list[Tensor] = [
                each for each in distinct.values() if isinstance(each, nn.Parameter)
            ]
            others = others or list(distinct.values()) * has_no_optimizer
            self._unstepped.update(map(id, others))
            gradients = parameters.gradients(others) if has_no_optimizer else []
            if others:
                self._send(
                    "backward", others, parameters.sketches(others), parameters.sketches(gradients)
                )

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if id(optimizer) in self._ended:
            self._end_step()
        is_new = id(optimizer) not in self._optimizers
        self._optimizers[id(optimizer)] = optimizer
        # A closure's backward pass may yet begin the next step.
        is_due = is_sampled(self._step) or (has_closure and is_sampled(self._step + 1))
        if is_new or is_due:
            own = parameters.of_optimizer(optimizer)
            self._updates.stepped.update(map(id, own))
        if is_new:
            self._names.clear()  # its parameters may have the ids of freed ones
            layout = set(zip(self._names_of(own), (each.shape for each in own), strict=True))
            self._turns.append(_Turns(ref(optimizer), layout))
            self._turns_of[id(optimizer)] = self._turns[-1]
        self._turns_of[id(optimizer)].last_step = self._step
        if is_due and id(optimizer) not in self._begun:  # or a subclass calls its base's
            gradients = None if has_closure else self._gradients(own)
            self._begun[id(optimizer)] = _Begun(parameters.sketches(own), gradients)

    def after_step(self, optimizer: Optimizer) -> None:
        self._ended.add(id(optimizer))
        begun = self._begun.pop(id(optimizer), None)
        if not begun or not is_sampled(self._step):
            return
        own = parameters.of_optimizer(optimizer)
        gradients, had = begun.gradients or self._gradients(own)
        weights = parameters.sketches(own)
        if len(weights) == len(begun.weights):
            self._updates.after_step(own, had, has_moved=weights != begun.weights)
            self.waits.end_step(self._step)
            self._send("step", own, begun.weights, gradients, weights)

    def finish(self) -> None:
        native.library.fastci_count_host_waits(False)
        self._updates.end_step(was_taken=bool(self._ended))
        self._updates.finish()
        alive = _parameters_of(self._not_superseded())
        if self._unstepped - self._updates.stepped:
            wanted = self._unstepped - self._updates.stepped
            alive += [each for n, (_, each) in parameters.in_modules().items() if n in wanted]
        self._send("end", alive, parameters.sketches(alive))

    def give_up(self, error: Exception) -> None:
        self.is_lost = True
        self._send("end", [], problem=f"{type(error).__name__}: {error}"[:200])

    def _is_pass_sampled(self) -> bool:
        return is_sampled(self._step) and is_sampled(self._passes_in_step)

    def _end_step(self) -> None:
        self._updates.end_step()
        self._step, self._passes_in_step, self._loss = self._step + 1, 0, None
        self._ended.clear()

    def _optimised(self) -> list[Tensor]:
        return _parameters_of(self._optimizers.values())

    def _not_superseded(self) -> list[Optimizer]:
        """By a later model like its own. Whether such a one is still alive is down to chance."""
        last = {key: t.last_step for t in sorted(self._turns, key=_LAST_STEP) for key in t.layout}
        latest = (t for t in self._turns if all(last[key] == t.last_step for key in t.layout))
        return [each for turns in latest if (each := turns.optimizer()) is not None]

    def _gradients(self, own: list[Tensor]) -> tuple[bytes, list[bool]]:
        gradients = parameters.gradients(own)
        had = [each is not None for each in gradients]
        trained = [each for each, is_so in zip(own, had, strict=True) if is_so]
        site = native.library.fastci_garbage_in(*parameters.addresses([*gradients, *trained]))
        if site >= 0:
            findings.uninitialised(site, "an optimiser's step")
        return parameters.sketches(gradients), had

    def _names_of(self, tensors: list[Tensor]) -> list[str]:
        key = tuple(id(each) if isinstance(each, nn.Parameter) else 0 for each in tensors)
        if key not in self._names:
            known = parameters.in_modules() if any(key) else {}
            self._names[key] = [known[each][0] if each in known else "" for each in key]
        return self._names[key]

    def _growth_line(self) -> str | None:
        """Notes the lines that allocate in one step, and later asks whose memory is left."""
        if len(self._ended) == 1:
            self._memory.append(native.library.fastci_bytes_in_use())
            last = self._memory[-3:]
            if self._growth_step == self._step - 1 > 0:
                native.library.fastci_want_sites(0)
            elif not self._growth_step and len(last) == 3 and last[0] < last[1] < last[2]:
                self._growth_step = self._step
                native.library.fastci_want_sites(_KERNELS_TO_LOCATE)
        is_known = 0 < self._growth_step < self._step - 1
        return findings.line_of(native.library.fastci_site_of_survivors()) if is_known else None

    def _send(
        self,
        moment: Literal["backward", "step", "end"],
        tensors: list[Tensor],
        *sketches: bytes,
        problem: str = "",
    ) -> None:
        if moment != "end" or not self._passes:
            self._rank = findings.rank() or self._rank
        connection.tell_once(
            "sample",
            sketches,
            process=self._name,
            rank=self._rank,
            moment=moment,
            step=self._step,
            passes=self._passes,
            names=self._names_of(tensors),
            shapes=[each.shape for each in tensors],
            has_narrow_weights=any(each.element_size() < 4 for each in tensors),
            location=frames.here(),
            loss=self._loss if self._loss is not None and math.isfinite(self._loss) else None,
            loss_location=self._loss_line,
            digits=native.library.fastci_fewest_digits(),
            memory=native.library.fastci_bytes_in_use(),
            growth_location=self._growth_line() if moment == "step" else None,
            peak_location=findings.line_of(native.library.fastci_peak_site()),
            waits=self.waits.counted,
            gpus=self._gpus,
            problem=problem,
        )
