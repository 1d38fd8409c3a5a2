"""The ranks of one init_process_group: matches their operations, and judges a stall."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import c4
from cluster_model._events import Fault
from cluster_model._meeting import Completed, Meeting, Part
from cluster_model._messages import Create, Issue, Join, Leave, Pause, Reply, Touch, Wait

Answer = Callable[[Reply, Sequence[bytes]], None]


@dataclass
class Member:
    world: World
    join: Join
    answer: Answer | None  # None once its connection has ended
    end: Literal["finished", "crashed", "stopped"] | None = None
    failure: c4.Failure | None = None
    groups: list[c4.Group] = field(default_factory=list)
    operations: dict[int, c4.Operation] = field(default_factory=dict)  # by work
    issued: Counter[object] = field(default_factory=Counter)  # by channel
    results: dict[int, tuple[Reply, list[bytes]]] = field(default_factory=dict)  # not yet asked for
    waits: set[int] = field(default_factory=set)
    blocked_on: int | None = None
    stack: tuple[str, ...] = ()  # where it is blocked
    farewell: int | None = None
    pauses: list[c4.Failure | None] = field(default_factory=list)  # until all ranks have paused

    @property
    def is_running(self) -> bool:
        return not self.end and self.blocked_on is None and not self.pauses

    def record(self) -> c4.Rank:
        awaited = None if self.blocked_on is None else self.operations[self.blocked_on]
        state = self.end or ("waiting" if awaited else "running")
        operations = tuple(self.operations.values())
        if self.pauses and not self.end:
            failure = self.pauses[0]
            state = "crashed" if failure else "finished"
            return c4.Rank(state, operations, None, tuple(self.groups), failure)
        stack = self.stack if awaited else ()
        return c4.Rank(state, operations, awaited, tuple(self.groups), self.failure, stack)

    def reply(self, reply: Reply, blobs: Sequence[bytes] = ()) -> None:
        self.waits.discard(reply.work)
        self.blocked_on = None
        if self.answer:
            self.answer(reply, blobs)


class World:
    def __init__(self, size: int) -> None:
        self.completed: list[Completed] = []
        self._size = size
        self._members: dict[int, Member] = {}
        self._never_coming: dict[int, c4.Failure | None] = {}
        self._meetings: dict[object, Meeting] = defaultdict(Meeting)
        self._races: list[tuple[Touch, c4.Race]] = []
        self._verdict: Fault | None = None
        self._latest = "", 0.0  # the session and time of the last message

    @property
    def is_full(self) -> bool:
        return len(self._members) == self._size

    @property
    def is_given_up(self) -> bool:
        return any(member.end for member in self._members.values()) or bool(self._verdict)

    @property
    def launch(self) -> str | None:
        """The launch whose workers are this world's ranks, if they all come from one."""
        launches = {member.join.launch for member in self._members.values()}
        return launches.pop() if len(launches) == 1 else None

    def has_seen(self, rank: int) -> bool:
        return rank in self._members

    def admit(self, join: Join, answer: Answer) -> Member:
        self._note(join)
        self._never_coming.pop(join.rank, None)
        member = self._members[join.rank] = Member(self, join, answer)
        return member

    def stop_expecting(self, exits: Mapping[int, c4.Failure | None]) -> None:
        missing = set(range(self._size)) - set(self._members) - set(self._never_coming)
        if gone := missing.intersection(exits):
            self._never_coming.update({rank: exits[rank] for rank in gone})
            self._settle()

    def handle(
        self,
        member: Member,
        message: Create | Issue | Wait | Touch | Pause | Leave,
        blobs: list[bytes],
    ) -> None:
        self._note(message)
        match message:
            case Create():
                member.groups.append(message.group)
            case Issue():
                self._issue(member, message, blobs)
            case Wait():
                self._wait(member, message)
            case Touch():
                operation = member.operations[message.work]
                race = c4.Race(member.join.rank, operation, message.location, message.stack)
                self._races.append((message, race))
            case Pause():
                self._pause(member, message)
            case Leave():
                member.end = "crashed" if message.failure else "finished"
                member.failure, member.farewell = message.failure, message.work
                member.blocked_on = None
                self._settle()

    def lose(self, member: Member, *, stopped: bool) -> None:
        """The connection has ended. After one rank fails, launchers kill the others."""
        member.answer = None
        member.results.clear()
        if not member.end:
            failed = any(other.end == "crashed" for other in self._members.values())
            if stopped or failed or any(self._never_coming.values()):
                member.end = "stopped"
            else:
                member.end, member.blocked_on = "crashed", None
            self._settle()

    def explain_death(self, pid: int, failure: c4.Failure) -> None:
        for member in self._members.values():
            if member.join.pid == pid and member.end != "finished" and not member.failure:
                member.end, member.failure, member.blocked_on = "crashed", failure, None

    def faults(self) -> list[Fault]:
        """Races first, since a wrong value may be why a rank later failed."""
        # Ranks that never joined are not coming now, but nothing is known against them.
        last = self._verdict or self._judge(unseen=c4.Rank("stopped"))
        faults = []
        for diagnosis in c4.diagnose_races(race for _, race in self._races):
            touch = next(t for t, race in self._races if race.location == diagnosis.location)
            faults.append(Fault(touch.session, touch.at, diagnosis))
        return [*faults, last] if last else faults

    def _pause(self, member: Member, pause: Pause) -> None:
        member.pauses.append(pause.failure)
        present = [each for each in self._members.values() if not each.end]
        if all(each.pauses for each in present):
            for each in present:
                del each.pauses[0]
        self._settle()

    def _note(self, message: Join | Create | Issue | Wait | Touch | Pause | Leave) -> None:
        if message.at > self._latest[1]:
            self._latest = message.session, message.at

    def _issue(self, member: Member, issue: Issue, blobs: list[bytes]) -> None:
        operation = c4.Operation(
            issue.name,
            issue.group,
            issue.members,
            0,
            issue.arguments,
            issue.location,
            issue.sent,
            issue.expected,
            issue.unwinding,
            issue.caller,
        )
        # A rank that sends to itself is at both ends of one channel.
        side = operation.channel, issue.name == "recv"
        operation = member.operations[issue.work] = replace(operation, sequence=member.issued[side])
        member.issued[side] += 1
        if self._verdict:
            return
        place = operation.channel, operation.sequence
        self._meetings[place].parts.append(Part(member.join.rank, operation, issue, blobs))
        if self._meetings[place].can_complete:
            self._complete(self._meetings.pop(place))

    def _complete(self, meeting: Meeting) -> None:
        refusal = meeting.refusal()
        if not refusal and (summary := meeting.summary()):
            self.completed.append(summary)
        for part in meeting.parts:
            member, work = self._members[part.rank], part.issue.work
            parcels = {} if refusal else meeting.parcels_for(part.rank)
            result = Reply(work, error=refusal, sources=tuple(parcels)), list(parcels.values())
            if work in member.waits:
                member.reply(*result)
            elif not member.end:
                member.results[work] = result

    def _wait(self, member: Member, wait: Wait) -> None:
        if wait.work in member.results:
            member.reply(*member.results.pop(wait.work))
        elif wait.blocks == "poll" and not self._verdict:
            member.reply(Reply(wait.work, done=False))
        else:
            member.waits.add(wait.work)
            if wait.blocks == "rank":
                member.blocked_on, member.stack = wait.work, wait.stack
            self._settle()

    def _settle(self) -> None:
        """Once no rank can move, judge the world and release those that wait."""
        members = self._members.values()
        if not self._verdict:
            accounted_for = len(members) + len(self._never_coming) == self._size
            if not accounted_for or any(member.is_running for member in members):
                return
            # With nobody to release, the verdict can wait for what the launcher has to say.
            if any(not member.end and not member.pauses for member in members):
                self._verdict = self._judge(unseen=c4.Rank("running"))
        error = "The job was stopped."
        if self._verdict:
            error = f"Simulated NCCL: {self._verdict.diagnosis.message}"
        self._meetings.clear()
        for member in members:
            for work in list(member.waits) if not member.end else ():
                member.reply(Reply(work, error=error))
            if member.farewell is not None:
                member.reply(Reply(member.farewell))
                member.farewell = None

    def _judge(self, unseen: c4.Rank) -> Fault | None:
        ranks = dict.fromkeys(range(self._size), unseen)
        for rank, failure in self._never_coming.items():
            ranks[rank] = c4.Rank("crashed" if failure else "finished", failure=failure)
        ranks.update({rank: member.record() for rank, member in self._members.items()})
        diagnosis = c4.diagnose(ranks)
        return Fault(*self._latest, diagnosis) if diagnosis else None
