"""One rank of a world, as the hub knows it."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import c4
from cluster_model._protocol import Issue, Join, Reply, Wait
from cluster_model._world.collectives import Contribution

Answer = Callable[[Reply, Sequence[bytes]], None]


@functools.lru_cache(maxsize=4096)
def _shared(stack: tuple[str, ...]) -> tuple[str, ...]:
    """A long job makes the same calls again and again."""
    return stack


@dataclass(eq=False)
class Rank:
    join: Join
    answer: Answer | None  # None once its connection has ended
    gpu: int  # the last that it used; at first, a guess
    timeout: float = math.inf  # the shortest of its groups'
    end: Literal["finished", "crashed", "stopped"] | None = None
    failure: c4.Failure | None = None
    groups: list[c4.Group] = field(default_factory=list)
    # Of the groups of each name. A long job makes thousands.
    members_of: dict[str, set[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(set))
    operations: dict[int, c4.Operation] = field(default_factory=dict)  # by work
    unfinished: dict[int, Contribution] = field(default_factory=dict)  # by work
    held: dict[int, Contribution] = field(default_factory=dict)  # not yet reached by their stream
    issued: Counter[object] = field(default_factory=Counter)  # by channel
    results: dict[int, tuple[Reply, list[bytes]]] = field(default_factory=dict)  # not yet asked for
    waits: set[int] = field(default_factory=set)
    blocked: Wait | None = None
    is_alone: bool = False  # when it last blocked, paused or left, no other Python thread ran
    hangs_for: float | None = None  # on purpose: the seconds after which its job is ended
    leave_request: int | None = None  # a work, answered once no rank is running
    pauses: list[c4.Failure | None] = field(default_factory=list)  # until all ranks have paused

    @property
    def number(self) -> int:
        return self.join.rank

    @property
    def is_running(self) -> bool:
        return not self.end and not self.blocked and not self.pauses

    @property
    def is_expecting(self) -> bool:
        """NCCL's watchdog times every operation, and gloo only those that are waited for."""
        return bool(self.waits) or any(p.issue.backend == "nccl" for p in self.unfinished.values())

    @property
    def awaited(self) -> Contribution | None:
        return self.first_of(self.blocked.work) if self.blocked else None

    def first_of(self, work: int) -> Contribution | None:
        """The operation that has to finish first, for this one to."""
        while work in self.held:
            work = next(self._gates(self.held[work]))
        return self.unfinished.get(work)

    def add(self, issue: Issue, blobs: list[bytes]) -> None:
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
            issue.backend,
            issue.needs,
            _shared(issue.stack),
            issue.connects,
            issue.is_batched,
            issue.bytes,
        )
        # A rank that sends to itself is at both ends of one channel.
        side = operation.channel, issue.name == "recv"
        operation = replace(operation, sequence=self.issued[side])
        self.issued[side] += 1
        part = Contribution(self.number, operation, issue, blobs)
        if not issue.is_internal:
            self.operations[issue.work] = operation
        self.gpu = self.gpu if issue.device is None else issue.device
        self.unfinished[issue.work] = self.held[issue.work] = part

    def start_next(self) -> Contribution | None:
        ready = (work for work, part in self.held.items() if next(self._gates(part), None) is None)
        return self.held.pop(next(ready, -1), None)

    def record(self) -> c4.Rank:
        started = tuple(op for work, op in self.operations.items() if work not in self.held)
        groups, queued = tuple(self.groups), len(self.held)
        rank = c4.Rank(self.end or "running", started, None, groups, self.failure, queued=queued)
        if self.pauses and not self.end:
            failure = self.pauses[0]
            return replace(rank, state="crashed" if failure else "finished", failure=failure)
        if self.blocked and self.awaited:
            state, stack = self.end or "waiting", self.blocked.stack or ()
            return replace(rank, state=state, awaited=self.awaited.operation, stack=stack)
        return replace(rank, awaited=self._given_up_by_gloo())

    def _given_up_by_gloo(self) -> c4.Operation | None:
        """Gloo raises at a short time-out, and at once if a peer has left. That was a wait too."""
        if not self.failure or "/gloo/" not in self.failure.description:
            return None
        calls = (part.operation for part in reversed(self.unfinished.values()))
        return next((call for call in calls if call.backend == "gloo"), None)

    def reply(self, reply: Reply, blobs: Sequence[bytes] = ()) -> None:
        self.stop_waiting(reply.work)
        if self.answer:
            self.answer(reply, blobs)

    def stop_waiting(self, work: int) -> None:
        self.waits.discard(work)
        if work in self.operations:
            self.blocked = None

    def _gates(self, part: Contribution) -> Iterator[int]:
        """The works that its stream waits for, and those ahead of it on its channel."""
        yield from (work for work in part.issue.after if work in self.unfinished)
        for work, other in self.held.items():
            if work < part.issue.work and other.operation.channel == part.operation.channel:
                yield work
