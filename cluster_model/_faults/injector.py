"""Fires injected faults in a job, and lets C4D look for the slow ones in its timing."""

from __future__ import annotations

import math
import os
import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import c4
from cluster_model._events import Fault
from cluster_model._faults.spec import Injection
from cluster_model._hardware import Hardware
from cluster_model._host.processes import descends_from
from cluster_model._protocol import Arm, Reply, Step
from cluster_model._world.rank import Answer, Rank
from cluster_model._world.world import World

if TYPE_CHECKING:
    from c4.timing import Transfer

# C4D takes a job for hung when it has not moved for this many usual steps, and these seconds.
_HUNG_STEPS, _HUNG_SECONDS = 10, 5
_STEPS_KEPT = 64


class Injector:
    """While it is armed, `flag` exists, and each rank reports its steps and operations.

    A test's faults are only for the processes under its pytest, and such tests take turns.
    """

    def __init__(self, hardware: Hardware, flag: Path) -> None:
        self._hardware, self._flag = hardware, flag
        self._is_recovering = bool(hardware.spares)
        self._is_for_all = False
        self._holders: dict[Answer, Arm] = {}  # several where each rank is a pytest
        self._queue: dict[Answer, Arm] = {}
        self._has_victim: set[World] = set()  # a rank was killed or hung on purpose
        self._slowness: dict[World, Fault] = {}
        self._reset()

    def _reset(self) -> None:
        self._armed: list[Injection] = []
        self._waiting: list[Injection] = []  # those that have not fired
        self._steps: Counter[int] = Counter()  # by rank
        self._slow_gpus: dict[int, float] = {}  # by place
        self._reports: dict[World, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
        self._surveys: dict[World, list[list[Transfer]]] = defaultdict(list)

    def arm_for_all(self, texts: Sequence[str]) -> str | None:
        """Returns what is wrong with them, if anything is."""
        self._is_for_all = True
        return self._arm(texts)

    def _arm(self, texts: Sequence[str]) -> str | None:
        try:
            injections = list(map(Injection.parse, texts))
            for injection in injections:
                self._hardware.check(injection.rank, injection.link)
        except ValueError as error:
            return str(error)
        # Where each rank is a pytest, each arms the same ones.
        self._waiting += (each for each in injections if each not in self._armed)
        self._armed += injections
        self._flag.touch()
        return None

    def misses(self) -> str | None:
        """Says which faults have not fired, if any."""
        missed = [
            f"{each} never fired: rank {each.rank} began {self._steps[each.rank]} optimiser steps "
            "in a process group on NCCL."
            for each in self._waiting
        ]
        return " ".join(missed) or None

    def hold(self, holder: Answer, request: Arm) -> None:
        if any(each.test != request.test for each in self._holders.values()):
            self._queue[holder] = request
            return
        if not (problem := self._arm(request.injections)):
            self._holders[holder] = request
        holder(Reply(0, error=problem), ())

    def release(self, holder: Answer) -> str | None:
        """After the last holder all is repaired, and the misses are returned."""
        self._queue.pop(holder, None)
        if not self._holders.pop(holder, None) or self._holders:
            return None
        misses = None
        if not self._is_for_all:
            misses = self.misses()
            self._flag.unlink()
            self._hardware.repair()
            self._reset()
        queue, self._queue = self._queue, {}
        for waiting in queue.items():
            self.hold(*waiting)
        return misses

    def report(self, world: World, rank: Rank, step: Step) -> None:
        number, rank.gpu = rank.number, step.gpu
        world.membership.is_bystander = not self._is_target(world)
        if world.membership.is_bystander:
            rank.reply(Reply(step.work))
            return
        if step.busy is not None:
            self._steps[number] += 1
            self._reports[world][number].append(step)
        for injection in list(self._waiting):
            if injection.rank == number and injection.step <= self._steps[number]:
                self._waiting.remove(injection)
                self._fire(injection, world, rank)
        if step.busy is not None and number == 0 and world not in self._slowness:
            self._look_for_slowness(world, step)
        if not rank.hangs_for:
            slowdown = self._slow_gpus.get(self._hardware.place(step.gpu), 1)
            rank.reply(Reply(step.work, slowdown=slowdown))

    def labelled(self, world: World, stall: Fault | None) -> list[Fault]:
        """A slow part that was found, and the world's stall, each marked if it was asked for."""
        if stall and world in self._has_victim and stall.diagnosis.kind in ("crash", "hang"):
            stall = replace(stall, injected=True)
        return [*dict.fromkeys(filter(None, [self._slowness.get(world), stall]))]

    def _is_target(self, world: World) -> bool:
        pytests = {each.pid for each in self._holders.values()}
        pids = (rank.join.pid for rank in world.membership.present)
        return self._is_for_all or any(descends_from(pid, pytests) for pid in pids)

    def _fire(self, injection: Injection, world: World, rank: Rank) -> None:
        if injection.kind in ("kill", "kill-node", "hang"):
            self._has_victim.add(world)
        match injection.kind:
            case "kill":
                _kill(world, [rank])
            case "kill-node":
                node_of, present = self._hardware.node_of, world.membership.present
                _kill(world, [each for each in present if node_of(each.gpu) == node_of(rank.gpu)])
            case "hang":
                rank.hangs_for = self._hung_after(world) if self._is_recovering else rank.timeout
            case "slow-gpu":
                self._slow_gpus[self._hardware.place(rank.gpu)] = injection.factor
            case "slow-nic":
                self._hardware.slow(rank.gpu, injection.factor)
            case "cut-link":
                self._hardware.slow(injection.link or rank.gpu, math.inf)

    def _hung_after(self, world: World) -> float:
        gaps = [later.at - step.at for step, later in pairwise(self._reports[world][0])]
        return max(_HUNG_SECONDS, math.ceil(_HUNG_STEPS * median(gaps or [0])))

    def _look_for_slowness(self, world: World, step: Step) -> None:
        """Only where there is some: the time of the host's CPU is a rough stand-in for a GPU's."""
        from c4.timing import Work, diagnose_timing, stragglers

        gpus = {rank.number: rank.gpu for rank in world.membership.present}
        found = []
        if self._hardware.is_damaged:
            transfers, probe = self._hardware.survey(gpus)
            surveys = self._surveys[world] = [*self._surveys[world][1 - _STEPS_KEPT :], transfers]
            sent = [each for survey in surveys for each in survey if each.seconds < math.inf]
            found += diagnose_timing((), sent, probe=probe)
        if self._slow_gpus.keys() & map(self._hardware.place, gpus.values()):
            reports = self._reports[world]
            done = min(len(reports[rank]) for rank in gpus)
            steps = range(1, done)[-_STEPS_KEPT:]  # the first includes the start-up
            found += stragglers(Work(r, n, reports[r][n].busy or 0) for r in gpus for n in steps)
        if found:
            self._slowness[world] = Fault(step.session, step.at, found[0].diagnosis, injected=True)
            if self._is_recovering:
                world.watchdog.abort(self._slowness[world])


def _kill(world: World, victims: list[Rank]) -> None:
    for victim in victims:
        world.membership.explain_death(victim.join.pid, c4.Failure("was killed", is_injected=True))
        with suppress(ProcessLookupError):
            os.kill(victim.join.pid, signal.SIGKILL)
    world.watchdog.check()
