"""The ranks of one init_process_group: matches their operations, and judges a stall."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import c4
from cluster_model import _last_words
from cluster_model._certainty import Suspicion, key_may_come, waiting_on_store
from cluster_model._events import Fault
from cluster_model._hardware import Hardware
from cluster_model._loops import loops_around
from cluster_model._meeting import Meeting, Meetings, Part
from cluster_model._member import Answer, Member
from cluster_model._messages import (
    Create,
    InWorld,
    Issue,
    Join,
    Leave,
    Pause,
    Reply,
    Resume,
    Touch,
    Wait,
)
from cluster_model._roster import Roster


class World:
    def __init__(self, size: int, root: Path, hardware: Hardware) -> None:
        self.roster = Roster(size)
        self.has_victim = False  # a rank was killed or hung on purpose
        self.slowness: Fault | None = None
        self.patience = math.inf  # seconds, after which a stall is ended
        self._root, self._hardware = root, hardware
        self._meetings = Meetings()
        self._has_nccl = False
        self._garbled: dict[str | None, Fault] = {}  # by location
        self._races: list[tuple[Touch, c4.Race]] = []
        self._suspicion: Suspicion | None = None
        self._verdict: Fault | None = None
        self._error: str | None = None  # once it is set, every operation fails with it
        self._latest = "", 0.0  # the session and time of the last message that changed anything
        self._looks: Counter[Member] = Counter()  # in a store, since then

    @property
    def is_given_up(self) -> bool:
        return any(member.end for member in self.roster.members) or bool(self._error)

    def admit(self, join: Join, answer: Answer) -> Member:
        self._note(join)
        self._has_nccl |= not join.on_gloo
        self.roster.add(member := Member(self, join, answer, self._hardware.usual_gpu(join.rank)))
        return member

    def handle(self, member: Member, message: InWorld, blobs: list[bytes]) -> None:
        if isinstance(message, Wait) and message.work in member.waits:
            self._looks[member] += 1
        elif not isinstance(message, Wait) or message.waiter != "nothing":
            self._note(message)
        match message:
            case Create():
                member.groups.append(message.group)
                member.timeout = min(member.timeout, message.timeout)
                self._has_nccl |= message.backend == "nccl"
            case Issue():
                member.add(message, blobs)
                self._advance([member])
            case Wait():
                self._wait(member, message)
            case Resume():
                self._resume(member, message.work)
            case Touch():
                operation = member.operations[message.work]
                race = c4.Race(member.join.rank, operation, message.location, message.stack)
                self._races.append((message, race))
            case Pause():
                self._pause(member, message)
            case Leave():
                member.end = "crashed" if message.failure else "finished"
                member.failure, member.farewell = message.failure, message.work
                member.blocked, member.is_alone = None, message.is_alone
                if message.failure:
                    self._drop_suspicion()
                self.settle()

    def lose(self, member: Member, *, stopped: bool) -> None:
        """The connection has ended. After one rank fails, launchers kill the others."""
        member.answer = member.farewell = None
        member.results.clear()
        if not member.end:
            if stopped or self.roster.has_failure:
                member.end = "stopped"
            else:
                member.end, member.blocked = "crashed", None
            self._drop_suspicion()
            self.settle()

    def settle(self) -> None:
        """Once no rank can move, judge the world and release those that wait."""
        members = self.roster.members
        if not self._error:
            if not self.roster.is_still or key_may_come(members, self._looks):
                return
            # With nobody to release, the verdict can wait for what the launcher has to say.
            if any(not member.end and not member.pauses for member in members):
                suspicion = self._suspicion
                fault = suspicion.fault if suspicion else self._judge(unseen=c4.Rank("running"))
                if fault:
                    self._try(fault)
                    return
        self._release_all()

    def end_if_stalled(self, seconds: float) -> None:
        present, seconds = self.roster.present, min(seconds, self.patience)
        is_stalled = any(member.is_expecting or member.is_hung for member in present)
        if is_stalled and time.monotonic() - self._latest[1] >= seconds:
            self.end(seconds)

    def end(self, seconds: float | None = None) -> None:
        """End a job that is taken to hang, with a diagnosis that has every rank's stack."""
        present = self.roster.present
        if self._error or not present:
            return
        seconds = round(time.monotonic() - self._latest[1]) if seconds is None else seconds
        ranks = self.roster.records(unseen=c4.Rank("running"))
        running = (member.join for member in present if member.is_running)
        for rank, (location, stack) in _last_words.end(running, self._root).items():
            member = self.roster.by_rank[rank]
            part = member.first_of(min(member.unfinished, default=-1))
            awaited = part.operation if part else None
            ranks[rank] = replace(ranks[rank], awaited=awaited, stack=stack, location=location)
        self.convict(Fault(*self._latest, c4.describe_stall(ranks, seconds)))

    def convict(self, fault: Fault) -> None:
        source = "Simulated NCCL" if self._has_nccl else "FastCI"
        self._verdict, self._error = fault, f"{source}: {fault.diagnosis.message}"
        self._release_all()

    def faults(self) -> list[Fault]:
        """Wrong values first, since they may be why a rank later failed."""
        # Ranks that never joined are not coming now, but nothing is known against them.
        last = self._verdict if self._error else self._judge(unseen=c4.Rank("stopped"))
        faults = [*self._garbled.values()]
        for diagnosis in c4.diagnose_races(race for _, race in self._races):
            touch = next(t for t, race in self._races if race.location == diagnosis.location)
            faults.append(Fault(touch.session, touch.at, diagnosis))
        if last and self.has_victim and last.diagnosis.kind in ("crash", "hang"):
            last = replace(last, injected=True)
        if last and not self._has_nccl and (last.diagnosis.kind == "crash" or not self._error):
            last = replace(last, survivable=True)
        return [*faults, *dict.fromkeys(filter(None, [self.slowness, last]))]

    def _pause(self, member: Member, pause: Pause) -> None:
        member.pauses.append(pause.failure)
        member.is_alone = pause.is_alone
        if all(each.pauses for each in self.roster.present):
            for each in self.roster.present:
                del each.pauses[0]
        self.settle()

    def _note(self, message: Join | InWorld) -> None:
        self._looks.clear()
        if message.at > self._latest[1]:
            self._latest = message.session, message.at

    def _advance(self, members: list[Member]) -> None:
        """Start their operations, and those that can start once these have finished."""
        while members and not self._error:
            if not (part := members[-1].start_next()):
                members.pop()
                continue
            # Gloo would connect such a group at random, out of sight.
            if part.issue.connects and part.issue.backend == "gloo" and self._clashes(part):
                continue
            for meeting, leaving in self._meetings.enter(part):
                members += self._release(meeting, leaving)

    def _clashes(self, part: Part) -> bool:
        groups = (group for member in self.roster.members for group in member.groups)
        given = {group.members for group in groups if group.name == part.operation.group_name}
        return sum(len(members) > 1 for members in given) > 1

    def _release(self, meeting: Meeting, parts: list[Part]) -> list[Member]:
        leaving = [(self.roster.by_rank[part.rank], part.issue.work) for part in parts]
        if self._suspicion and self._suspicion.awaited.intersection(leaving):
            self._drop_suspicion()
        if self._error or not parts:
            return []
        refusal = meeting.refusal()
        summary = None if refusal else meeting.summary()
        if summary and (found := self._hardware.obstacle(summary)):
            self.convict(Fault(*self._latest, found, injected=True))
            return []
        if garblers := {part.rank: part.operation for part in meeting.garblers()}:
            found = c4.describe_garbling(garblers)
            self._garbled.setdefault(found.location, Fault(*self._latest, found))
        schedule = self._hardware.carry(meeting, summary)
        for member, work in leaving:
            member.unfinished.pop(work, None)
            parcels = {} if refusal else meeting.parcels_for(member.join.rank)
            parcels |= {member.join.rank: schedule} if schedule else {}
            result = Reply(work, error=refusal, sources=tuple(parcels)), list(parcels.values())
            if work in member.waits:
                member.reply(*result)
            elif not member.end:
                member.results[work] = result
        return [member for member, _ in leaving if member.held]

    def _wait(self, member: Member, wait: Wait) -> None:
        if wait.work in member.results:
            member.reply(*member.results.pop(wait.work))
        elif wait.waiter == "nothing" and not self._error:
            member.reply(Reply(wait.work, done=False))
        else:
            member.waits.add(wait.work)
            if wait.stack is not None:
                member.blocked, member.is_alone = wait, wait.is_alone
            self.settle()

    def _resume(self, member: Member, work: int) -> None:
        member.stop_waiting(work)
        part = member.unfinished.pop(work, None)
        if part and part.issue.register:  # whether a key came late is no part of the history
            del member.operations[work]
            self._meetings.cancel(part)
        if self._suspicion and (member, work) in self._suspicion.awaited:
            self._drop_suspicion()

    def _drop_suspicion(self) -> None:
        suspicion, self._suspicion = self._suspicion, None
        if suspicion and suspicion.spoiled_at and not self._error:
            self._error = (
                f"This needs a real GPU: a host must run ahead of kernels that use the result of "
                f"{suspicion.spoiled_at}, and simulated ones run at once."
            )
            self._release_all()

    def _try(self, fault: Fault) -> None:
        members, kind = self.roster.members, fault.diagnosis.kind
        if kind == "deadlock" or (kind == "hang" and waiting_on_store(members)):
            self._suspicion = self._suspicion or Suspicion(fault)
        if not (self._suspicion and self._suspicion.let_run_ahead(members)):
            self.convict(fault)

    def _release_all(self) -> None:
        self._meetings.clear()
        for member in self.roster.members:
            for work in list(member.waits) if not member.end else ():
                member.reply(Reply(work, error=self._error or "The job was stopped."))
            if member.farewell is not None:
                member.reply(Reply(member.farewell))
                member.farewell = None

    def _judge(self, unseen: c4.Rank) -> Fault | None:
        diagnosis = c4.diagnose(self.roster.records(unseen), partial(loops_around, self._root))
        return Fault(*self._latest, diagnosis) if diagnosis else None
