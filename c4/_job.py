"""A job's records, indexed for the rules."""

from collections import defaultdict
from collections.abc import Collection, Mapping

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
        # A rank with nobody else to wait for has sent to itself.
        self.waits_for = {
            number: set(op.members) - set(self.meetings[op.channel, op.sequence]) or {number}
            for number, op in self.awaited.items()
        }
        # The ends of the chains of waiting: ranks that are waited for and wait for nobody.
        self.absent = {n for them in self.waits_for.values() for n in them} - set(self.awaited)

    def in_state(self, state: str) -> set[int]:
        return {number for number, rank in self.ranks.items() if rank.state == state}

    def cohorts(self, culprits: Collection[int]) -> tuple[Cohort, ...]:
        """The culprits come first, and share no cohort with their victims."""
        alike = defaultdict(list)
        for number, rank in self.ranks.items():
            stack = rank.failure.stack if rank.failure else rank.stack
            waits_for = tuple(sorted(self.waits_for.get(number, ())))
            alike[number in culprits, say.doing(rank), stack, waits_for].append(number)
        ordered = sorted(alike, key=lambda key: not key[0])
        return tuple(Cohort(tuple(alike[key]), *key[1:]) for key in ordered)
