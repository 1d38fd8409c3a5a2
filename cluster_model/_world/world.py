"""Acts on each message from a rank, and collects the faults of its world."""

from dataclasses import replace
from pathlib import Path

import c4
from cluster_model._events import Fault
from cluster_model._hardware import Hardware
from cluster_model._protocol import Create, InWorld, Issue, Join, Leave, Pause, Resume, Touch, Wait
from cluster_model._world.collectives import PendingCollectives
from cluster_model._world.matcher import Matcher
from cluster_model._world.membership import Membership
from cluster_model._world.rank import Answer, Rank
from cluster_model._world.watchdog import Watchdog


class World:
    def __init__(self, size: int, root: Path, hardware: Hardware) -> None:
        pending = PendingCollectives()
        self.membership = Membership(size)
        self.watchdog = Watchdog(self.membership, pending, root)
        self._matcher = Matcher(self.membership, pending, hardware, self.watchdog)
        self._hardware = hardware
        self._races: list[tuple[Touch, c4.Race]] = []

    @property
    def is_given_up(self) -> bool:
        return any(rank.end for rank in self.membership.members) or bool(self.watchdog.error)

    def admit(self, join: Join, answer: Answer) -> Rank:
        self.membership.add(rank := Rank(join, answer, self._hardware.usual_gpu(join.rank)))
        self.watchdog.observe(rank, join)
        return rank

    def handle(self, rank: Rank, message: InWorld, blobs: list[bytes]) -> None:
        self.watchdog.observe(rank, message)
        match message:
            case Create():
                rank.groups.append(message.group)
                rank.members_of[message.group.name].add(message.group.members)
                rank.timeout = min(rank.timeout, message.timeout)
                self.membership.has_nccl |= message.backend == "nccl"
            case Issue():
                rank.add(message, blobs)
                self._matcher.advance(rank)
            case Wait():
                self._matcher.wait(rank, message)
            case Resume():
                self._matcher.resume(rank, message.work)
            case Touch():
                operation = rank.operations[message.work]
                race = c4.Race(rank.number, operation, message.location, message.stack)
                self._races.append((message, race))
            case Pause():
                self._pause(rank, message)
            case Leave():
                self._leave(rank, message)

    def disconnect(self, rank: Rank, *, stopped: bool) -> None:
        """After one rank fails, launchers kill the others."""
        rank.answer = rank.leave_request = None
        rank.results.clear()
        if not rank.end:
            if stopped or self.membership.has_failure or self.membership.is_killed_whole():
                rank.end = "stopped"
            else:
                rank.end, rank.blocked = "crashed", None
            self.watchdog.drop_suspicion()
            self.watchdog.check()

    def wrong_values(self) -> list[Fault]:
        """Faults that stop no rank."""
        faults = [*self._matcher.garbled.values()]
        for diagnosis in c4.diagnose_races(race for _, race in self._races):
            touch = next(t for t, race in self._races if race.location == diagnosis.location)
            faults.append(Fault(touch.session, touch.at, diagnosis))
        return faults

    def stall(self) -> Fault | None:
        fault = self.watchdog.final_verdict()
        if not fault or self.membership.has_nccl:
            return fault
        return replace(fault, survivable=fault.diagnosis.kind == "crash" or not self.watchdog.error)

    def _pause(self, rank: Rank, pause: Pause) -> None:
        rank.pauses.append(pause.failure)
        rank.is_alone = pause.is_alone
        if all(each.pauses for each in self.membership.present):
            for each in self.membership.present:
                del each.pauses[0]
        self.watchdog.check()

    def _leave(self, rank: Rank, leave: Leave) -> None:
        rank.end = "crashed" if leave.failure else "finished"
        rank.failure, rank.leave_request = leave.failure, leave.work
        rank.blocked, rank.is_alone = None, leave.is_alone
        if leave.failure:
            self.watchdog.drop_suspicion()
        self.watchdog.check()
