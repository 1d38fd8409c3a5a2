"""Matches the operations of a world's ranks, and hands each rank its results."""

import c4
from cluster_model._events import Fault
from cluster_model._hardware import Completed, Hardware
from cluster_model._protocol import Reply, Wait
from cluster_model._world.collectives import Contribution, PendingCollective, PendingCollectives
from cluster_model._world.membership import Membership
from cluster_model._world.rank import Rank
from cluster_model._world.watchdog import Watchdog


class Matcher:
    def __init__(
        self,
        membership: Membership,
        pending: PendingCollectives,
        hardware: Hardware,
        watchdog: Watchdog,
    ) -> None:
        self.garbled: dict[str | None, Fault] = {}  # by location
        self._membership, self._pending = membership, pending
        self._hardware, self._watchdog = hardware, watchdog

    def advance(self, rank: Rank) -> None:
        """Start its operations, and those of any rank that can start once these have finished."""
        ranks = [rank]
        while ranks and not self._watchdog.error:
            if not (part := ranks[-1].start_next()):
                ranks.pop()
            elif not self._would_connect_at_random(part):
                for collective, leaving in self._pending.enter(part):
                    ranks += self._finish(collective, leaving)

    def wait(self, rank: Rank, wait: Wait) -> None:
        if wait.work in rank.results:
            rank.reply(*rank.results.pop(wait.work))
        elif wait.waiter == "nothing" and not self._watchdog.error:
            rank.reply(Reply(wait.work, done=False))
        else:
            rank.waits.add(wait.work)
            if wait.stack is not None:
                rank.blocked, rank.is_alone = wait, wait.is_alone
            self._watchdog.check()

    def resume(self, rank: Rank, work: int) -> None:
        rank.stop_waiting(work)
        part = rank.unfinished.pop(work, None)
        if part and part.issue.register:  # whether a key came late is no part of the history
            del rank.operations[work]
            self._pending.cancel(part)
        self._watchdog.work_ended(rank, work)

    def _would_connect_at_random(self, part: Contribution) -> bool:
        """Gloo does so, out of sight, with a group that was given different members."""
        if not (part.issue.connects and part.issue.backend == "gloo"):
            return False
        name = part.operation.group_name
        given = {each for rank in self._membership.members for each in rank.members_of[name]}
        return sum(len(members) > 1 for members in given) > 1

    def _finish(self, collective: PendingCollective, parts: list[Contribution]) -> list[Rank]:
        """Returns the ranks that may now start more."""
        watchdog = self._watchdog
        leaving = [(self._membership.by_rank[part.rank], part.issue.work) for part in parts]
        for rank, work in leaving:
            watchdog.work_ended(rank, work)
        if watchdog.error or not parts:
            return []
        refusal = collective.refusal()
        summary = None if refusal else collective.summary(self._membership.is_bystander)
        if summary and (found := self._hardware.obstacle(summary)):
            watchdog.abort(watchdog.dated(found, injected=True))
            return []
        if garblers := {part.rank: part.operation for part in collective.garblers()}:
            found = c4.describe_garbling(garblers)
            self.garbled.setdefault(found.location, watchdog.dated(found))
        schedule = self._count(collective.parts, summary)
        for rank, work in leaving:
            rank.unfinished.pop(work, None)
            buffers = {} if refusal else collective.buffers_for(rank.number)
            buffers |= {rank.number: schedule} if schedule else {}
            result = Reply(work, error=refusal, sources=tuple(buffers)), list(buffers.values())
            if work in rank.waits:
                rank.reply(*result)
            elif not rank.end:
                rank.results[work] = result
        return [rank for rank, _ in leaving if rank.held]

    def _count(self, parts: list[Contribution], done: Completed | None) -> bytes | None:
        """Count what moved. For the opening of a collective along trees, returns its schedule."""
        issue = parts[0].issue
        if done and issue.is_internal:
            return self._hardware.schedule(done)
        if done:
            self._hardware.record(done)
        elif issue.is_internal and parts[0].operation.is_transfer:
            self._hardware.tree_traffic[issue.members] += sum(part.issue.bytes for part in parts)
        return None
