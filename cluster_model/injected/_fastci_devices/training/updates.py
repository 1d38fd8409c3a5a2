"""Finds gradients that are computed and never reach a step."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from _fastci_devices.build import native
from _fastci_devices.hub import frames
from _fastci_devices.training import findings, parameters

_UNREAD, _USED = 0, 2  # of the `Fate` in csrc/shadow.h
_MOST_PASSES = 64


class _Pass(NamedTuple):
    location: str | None
    stack: tuple[str, ...]
    owners: list[int]  # the id of the tensor that each gradient is of
    first: int  # the number of the first gradient


class Updates:
    def __init__(self) -> None:
        self.stepped: set[int] = set()  # by id, as all tensors here are
        self._passes: list[_Pass] = []  # of this step
        self._times_lost: Counter[tuple[str, ...]] = Counter()
        self._with_gradient: set[int] = set()  # parameters, after some backward pass
        self._unused: set[int] = set()  # those whose gradients only other passes have read
        self._used: set[int] = set()
        self._never_given_one: set[int] | None = None  # of the optimisers' trainable parameters
        self._given_one: set[int] = set()
        self._names: dict[int, str] = {}  # of those that no optimiser has
        self._has_moved = False
        self._step: tuple[str | None, list[str]] = None, []

    def after_pass(self, leaves: Sequence[Tensor], optimised: Sequence[Tensor]) -> None:
        """A sharded parameter gets its gradient without being a leaf."""
        tensors = list({id(each): each for each in (*leaves, *optimised)}.values())
        pairs = zip(tensors, parameters.gradients(tensors), strict=True)
        given = {id(each): (each, gradient) for each, gradient in pairs if gradient is not None}
        if not given or len(self._passes) == _MOST_PASSES:
            return
        self._with_gradient.update(n for n in given if isinstance(given[n][0], nn.Parameter))
        followed = parameters.addresses([gradient for _, gradient in given.values()])
        first = native.library.fastci_follow_gradients(*followed)
        self._passes.append(_Pass(frames.here(), tuple(frames.stack()), list(given), first))

    def after_step(self, own: Sequence[Tensor], had: Sequence[bool], has_moved: bool) -> None:
        """`had` says which of the optimiser's parameters had a gradient."""
        self._given_one.update(id(each) for each, is_so in zip(own, had, strict=True) if is_so)
        trainable = {id(each) for each in own if each.requires_grad}
        self._never_given_one = (trainable | (self._never_given_one or set())) - self._given_one
        self._has_moved |= has_moved
        if unnamed := self._with_gradient - self.stepped - self._names.keys():
            known = parameters.in_modules()
            self._names |= {each: known[each][0] if each in known else "" for each in unnamed}
        self._step = frames.here(), frames.stack()

    def end_step(self, was_taken: bool = True) -> None:
        passes, self._passes = self._passes, []
        lost, kept = [], set()
        for each in passes:
            fates = ctypes.create_string_buffer(len(each.owners))
            native.library.fastci_take_fates(each.first, len(fates), fates)
            for owner, fate in zip(each.owners, fates.raw, strict=True) if was_taken else ():
                (self._used if fate == _USED else self._unused).add(owner)
            if set(fates.raw) == {_UNREAD} and not self.stepped.isdisjoint(each.owners):
                lost.append(each)
            else:
                kept.add(each.stack)
        for each in {each.stack: each for each in lost}.values() if was_taken else ():
            self._times_lost[each.stack] += 1
            # Once is what a warm-up does.
            is_habit = self._times_lost[each.stack] > 1
            if is_habit or each.stack in kept or not kept:
                self._report(
                    f"cleared the gradients of the backward pass{findings.at(each.location)} "
                    f"before anything had read them, so the step{findings.at(self._step[0])} went "
                    "without them.",
                    needs_base=not is_habit,
                )

    def finish(self) -> None:
        if self._never_given_one is None:
            return
        step = f"an optimiser{findings.at(self._step[0])}"
        orphans = (self._with_gradient & self._unused) - self._used - self.stepped
        if self._with_gradient and not self._given_one and not self._has_moved:
            cause = "were cleared first"
            if self._with_gradient - self.stepped:
                cause = "went to other tensors, as they do when a model is wrapped afterwards"
            self._report(f"stepped {step} whose parameters never had a gradient: those {cause}.")
        elif orphans:
            names = sorted(filter(None, map(self._names.get, orphans)))
            count = f"{len(orphans)} parameter{'s' * (len(orphans) > 1)}"
            self._report(
                f"computed gradients for {count}{f' ({names[0]})' if names else ''} that nothing "
                f"read, and stepped {step} that lacks them.",
                # To train only a part of a model is no fault, unless that is news.
                needs_base=not self._never_given_one,
                extent=len(orphans),
            )

    def _report(self, deed: str, *, needs_base: bool = False, extent: int = 0) -> None:
        location, stack = self._step
        more = {"stack": stack, "needs_base": needs_base, "extent": extent}
        findings.report("lost-update", location, deed, is_whole=not needs_base, **more)
