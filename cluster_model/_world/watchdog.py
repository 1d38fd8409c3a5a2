"""Notices when no rank of a world can move, asks C4D why, and releases those that wait."""

import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import c4
from cluster_model._events import Fault
from cluster_model._protocol import InWorld, Join, Reply, Wait
from cluster_model._world import stack_dump
from cluster_model._world.collectives import PendingCollectives
from cluster_model._world.deadlock import SuspectedDeadlock, key_may_come, waiting_on_store
from cluster_model._world.loops import loops_around
from cluster_model._world.membership import Membership
from cluster_model._world.rank import Rank


class Watchdog:
    def __init__(self, membership: Membership, pending: PendingCollectives, root: Path) -> None:
        self.error: str | None = None  # once it is set, every operation fails with it
        self._membership, self._pending, self._root = membership, pending, root
        self._suspected: SuspectedDeadlock | None = None
        self._verdict: Fault | None = None
        self._latest = "", 0.0  # the session and time of the last message that changed anything
        self._looks: Counter[Rank] = Counter()  # in a store, since then

    def observe(self, rank: Rank, message: Join | InWorld) -> None:
        """Call it before the message is acted on. Polling is no progress."""
        if isinstance(message, Wait) and message.work in rank.waits:
            self._looks[rank] += 1
        elif not isinstance(message, Wait) or message.waiter != "nothing":
            self._looks.clear()
            if message.at > self._latest[1]:
                self._latest = message.session, message.at

    def dated(self, diagnosis: c4.Diagnosis, *, injected: bool = False) -> Fault:
        """As of the last progress."""
        return Fault(*self._latest, diagnosis, injected)

    def check(self) -> None:
        """Once no rank can move, diagnose the world and release those that wait."""
        ranks = self._membership.members
        if not self.error:
            if not self._membership.is_still or key_may_come(ranks, self._looks):
                return
            # With nobody to release, the verdict can wait for what the launcher has to say.
            if any(not rank.end and not rank.pauses for rank in ranks):
                suspected = self._suspected
                if fault := suspected.fault if suspected else self._diagnose(c4.Rank("running")):
                    self._verify(fault)
                    return
        self._release_all()

    def work_ended(self, rank: Rank, work: int) -> None:
        if self._suspected and (rank, work) in self._suspected.awaited:
            self.drop_suspicion()

    def drop_suspicion(self) -> None:
        suspected, self._suspected = self._suspected, None
        if suspected and suspected.tainted_at and not self.error:
            self.error = (
                f"This needs a real GPU: a host must run ahead of kernels that use the result of "
                f"{suspected.tainted_at}, and simulated ones run at once."
            )
            self._release_all()

    def end_if_stalled(self, seconds: float) -> None:
        present = self._membership.present
        seconds = min([seconds, *(rank.hangs_for or math.inf for rank in present)])
        is_stalled = any(rank.is_expecting or rank.hangs_for for rank in present)
        if is_stalled and time.monotonic() - self._latest[1] >= seconds:
            self.end(seconds)

    def end(self, seconds: float | None = None) -> None:
        """End a job that is taken to hang, with a diagnosis that has every rank's stack."""
        present = self._membership.present
        if self.error or not present:
            return
        seconds = round(time.monotonic() - self._latest[1]) if seconds is None else seconds
        records = self._membership.records(unseen=c4.Rank("running"))
        running = (rank.join for rank in present if rank.is_running)
        for number, (location, stack) in stack_dump.kill_and_read(running, self._root).items():
            rank = self._membership.by_rank[number]
            part = rank.first_of(min(rank.unfinished, default=-1))
            call = part.operation if part else None
            records[number] = replace(records[number], awaited=call, stack=stack, location=location)
        self.abort(self.dated(c4.describe_stall(records, seconds)))

    def abort(self, fault: Fault) -> None:
        source = "Simulated NCCL" if self._membership.has_nccl else "FastCI"
        self._verdict, self.error = fault, f"{source}: {fault.diagnosis.message}"
        self._release_all()

    def final_verdict(self) -> Fault | None:
        """Ranks that never joined are not coming now, but nothing is known against them."""
        return self._verdict if self.error else self._diagnose(unseen=c4.Rank("stopped"))

    def _verify(self, fault: Fault) -> None:
        ranks, kind = self._membership.members, fault.diagnosis.kind
        if kind == "deadlock" or (kind == "hang" and waiting_on_store(ranks)):
            self._suspected = self._suspected or SuspectedDeadlock(fault)
        if not (self._suspected and self._suspected.let_run_ahead(ranks)):
            self.abort(fault)

    def _release_all(self) -> None:
        self._pending.clear()
        for rank in self._membership.members:
            for work in list(rank.waits) if not rank.end else ():
                rank.reply(Reply(work, error=self.error or "The job was stopped."))
            if rank.leave_request is not None:
                rank.reply(Reply(rank.leave_request))
                rank.leave_request = None

    def _diagnose(self, unseen: c4.Rank) -> Fault | None:
        found = c4.diagnose(self._membership.records(unseen), partial(loops_around, self._root))
        return self.dated(found) if found else None
