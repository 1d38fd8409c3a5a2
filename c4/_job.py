"""A job's records, indexed for the rules."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from copy import copy

from c4 import _wording as say
from c4._records import Channel, Cohort, Operation, Rank


class Job:
    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self.ranks = dict(sorted(ranks.items()))
        self.meetings: dict[tuple[Channel, int], dict[int, Operation]] = defaultdict(dict)
        for number, rank in self.ranks.items():
            for op in rank.operations:
                self.meetings[op.channel, op.sequence][number] = op
        self.awaited = {n: rank.awaited for n, rank in self.ranks.items() if rank.awaited}
        self.waits_for = {n: self._awaited_by(n, op) for n, op in self.awaited.items()}

    @property
    def absent(self) -> set[int]:
        """The ends of the chains of waiting: ranks that are waited for and wait for nobody."""
        return {n for them in self.waits_for.values() for n in them} - set(self.awaited)

    def _awaited_by(self, number: int, op: Operation) -> set[int]:
        meeting = self.meetings[op.channel, op.sequence]
        if missing := set(op.needs or op.members) - set(meeting):
            return missing
        # All have come, with different calls; or the rank has sent to itself.
        call = op.name, op.arguments
        return {n for n, other in meeting.items() if (other.name, other.arguments) != call} or {
            number
        }

    def without_store_waits(self) -> "Job":
        """The same, with only the waits that are known to be for particular ranks."""
        on_store = {n for n, op in self.awaited.items() if op.backend == "store"}
        job = copy(self)
        job.waits_for = {n: them for n, them in self.waits_for.items() if n not in on_store}
        return job

    def in_state(self, state: str) -> set[int]:
        return {number for number, rank in self.ranks.items() if rank.state == state}

    def cohorts(
        self, culprits: Collection[int], parted_at: Operation | None = None
    ) -> tuple[Cohort, ...]:
        """The culprits come first, and share no cohort with their victims.

        If the ranks fell out of step earlier, the stacks are those of that moment.
        """
        parting = self.meetings[parted_at.channel, parted_at.sequence] if parted_at else {}
        alike = defaultdict(list)
        for number, rank in self.ranks.items():
            doing, stack = say.doing(rank), rank.failure.stack if rank.failure else rank.stack
            if (call := parting.get(number)) and call.stack:
                doing, stack = f"{doing}, out of step since this {call.name}", call.stack
            waits_for = tuple(sorted(self.waits_for.get(number, ())))
            alike[number in culprits, doing, stack, waits_for, rank.state].append(number)
        ordered = sorted(alike, key=lambda key: not key[0])
        return tuple(Cohort(tuple(alike[key]), *key[1:]) for key in ordered)
