"""Watches how tests move the global random generators.

A state says little, since it depends on every draw before. So each test is noted with how far it
advanced a generator, or with the state that it left if it seeded it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import string_at
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple
from zlib import crc32

from _fastci.runtime.import_hooks import after_import
from _fastci.state.parts import label_of

_WORDS = 624  # in a Mersenne Twister's state: its position tells the draws only modulo this
_TORCH_POSITION = slice(16, 24)  # in the bytes of its CPU generator's state


class Reading(NamedTuple):
    position: int
    digest: int


class Draw:
    """What a test or a fixture has done to one generator. `evidence/model.py` has the fields."""

    def __init__(self, was_seeded: bool) -> None:
        self.was_seeded, self.inherits, self.effect, self.amount = was_seeded, False, "advanced", 0


class Generator:
    def __init__(self, name: str, read: Callable[[], Reading], period: int) -> None:
        self.name, self._read, self._period = name, read, period
        self._last, self._is_seeded = read(), False
        self._seed: object = None
        self._was_reseeded = self._drew_first = False

    def before_seeding(self, seed: object) -> None:
        if not self._was_reseeded:
            with suppress(Exception):  # a test has left a mock in the library
                self._drew_first = self._read() != self._last
        self._was_reseeded, self._seed = True, label_of(seed)

    def add_to(self, draws: dict[tuple[str, str], Draw], owner: str) -> None:
        """What has happened since this was last called."""
        before, now = self._last, self._read()
        if now == before and not self._was_reseeded:
            return
        draw = draws.setdefault((self.name, owner), Draw(self._is_seeded))
        if draw.effect == "advanced":
            draw.inherits |= self._drew_first or not self._was_reseeded
        if self._was_reseeded and now == before and now.digest:
            draw.effect = "restored"  # or seeded to where it was
        elif self._was_reseeded:
            self._is_seeded = self._seed is not None
            draw.effect = "seeded" if self._is_seeded else "randomised"
        if draw.effect == "advanced":
            draw.amount = (draw.amount + now.position - before.position) % self._period
        elif draw.effect != "randomised":  # too few bits to confirm a guess at a seed
            draw.amount = crc32(ascii((self._seed, now.digest)).encode()) & 0xFFFF
        self._last, self._was_reseeded, self._drew_first = now, False, False


class Generators:
    """Must be made before the project is imported, to see it seed them."""

    def __init__(self) -> None:
        self._all: list[Generator] = []
        self._draws: dict[tuple[str, str], Draw] = {}
        after_import("random", self._watch_random)
        after_import("numpy.random", self._watch_numpy)
        after_import("torch", self._watch_torch)

    def attribute_to(self, owner: str) -> None:
        for generator in self._all:
            generator.add_to(self._draws, owner)

    def take(self) -> list[list[object]]:
        draws, self._draws = self._draws, {}
        rank = int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0
        return [
            [name, rank, owner, each.effect, each.amount, each.inherits, each.was_seeded]
            for (name, owner), each in draws.items()
        ]

    def _watch(self, name: str, read: Callable[[], Reading], period: int = _WORDS) -> Generator:
        self._all.append(Generator(name, read, period))
        return self._all[-1]

    def _watch_random(self, random: ModuleType) -> None:
        if hasattr(random, "_inst"):  # or it is the project's own
            generator = self._watch("random", partial(_of_random, random.getstate))
            _call_before(generator.before_seeding, "seed", random)

    def _watch_numpy(self, random: ModuleType) -> None:
        if hasattr(random, "mtrand"):
            generator = self._watch("NumPy", partial(_of_numpy, random.get_state))
            _call_before(generator.before_seeding, "seed", random)

    def _watch_torch(self, torch: Any) -> None:
        """TorchScript knows `torch.manual_seed` by identity, so it is seen as it seeds the GPUs."""
        if not hasattr(torch, "default_generator"):
            return
        on_cpu = self._watch("torch", partial(_of_torch, torch))
        on_gpus = self._watch("torch.cuda", partial(_of_gpus, torch.cuda), period=1 << 32)

        def before_seeding(seed: object) -> None:
            caller = sys._getframe(2)
            is_for_all = caller.f_globals.get("__name__") == "torch.random"
            seed = None if is_for_all and caller.f_code.co_name == "seed" else seed
            for generator in (on_gpus, on_cpu) if is_for_all else (on_gpus,):
                generator.before_seeding(seed)

        for name in ("manual_seed", "manual_seed_all"):
            _call_before(before_seeding, name, torch.cuda.random, torch.cuda)


def _call_before(notify: Callable[[object], None], name: str, *modules: ModuleType) -> None:
    """Wraps a function that seeds, in each of the modules that offer it."""
    seed = getattr(modules[0], name)

    @wraps(seed)
    def notifying(*arguments: object, **options: object) -> object:
        notify(next(iter((*arguments, *options.values())), None))
        return seed(*arguments, **options)

    notifying.__module__, notifying.__qualname__ = modules[0].__name__, name  # for pickle
    for module in modules:
        setattr(module, name, notifying)


def _of_random(get_state: Callable[[], Any]) -> Reading:
    words = get_state()[1]
    return Reading(words[-1], hash(words))


def _of_numpy(get_state: Callable[..., Any]) -> Reading:
    state = get_state(legacy=False)["state"]
    if "pos" not in state:  # it has been given another algorithm
        return Reading(0, crc32(ascii(state).encode()))
    return Reading(state["pos"], crc32(state["key"], state["pos"]))


def _of_torch(torch: Any) -> Reading:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        state = torch.default_generator.get_state()
        data = string_at(state.data_ptr(), state.numel())
    return Reading(int.from_bytes(data[_TORCH_POSITION], sys.byteorder), crc32(data))


def _of_gpus(cuda: Any) -> Reading:
    is_ready = cuda._initialized is True
    offset = sum(each.get_offset() for each in cuda.default_generators) if is_ready else 0
    return Reading(offset, offset)
