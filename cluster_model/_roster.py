"""Who is in a world, who has left it, and who will never come."""

from collections.abc import Collection, Mapping

import c4
from cluster_model._member import Member


class Roster:
    def __init__(self, size: int) -> None:
        self.size = size
        self.by_rank: dict[int, Member] = {}
        self._never_coming: dict[int, c4.Failure | None] = {}

    @property
    def members(self) -> Collection[Member]:
        return self.by_rank.values()

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members if not member.end]

    @property
    def is_full(self) -> bool:
        return len(self.members) == self.size

    @property
    def is_still(self) -> bool:
        is_accounted_for = len(self.members) + len(self._never_coming) == self.size
        return is_accounted_for and not any(member.is_running for member in self.members)

    @property
    def has_failure(self) -> bool:
        return any(m.end == "crashed" for m in self.members) or any(self._never_coming.values())

    @property
    def launch(self) -> str | None:
        """The launch whose workers are this world's ranks, if they all come from one."""
        launches = {member.join.launch for member in self.members}
        return launches.pop() if len(launches) == 1 else None

    def add(self, member: Member) -> None:
        self._never_coming.pop(member.join.rank, None)
        self.by_rank[member.join.rank] = member

    def stop_expecting(self, exits: Mapping[int, c4.Failure | None]) -> bool:
        """Whether any of these is news."""
        missing = set(range(self.size)) - set(self.by_rank) - set(self._never_coming)
        gone = {rank: exits[rank] for rank in missing.intersection(exits)}
        self._never_coming |= gone
        return bool(gone)

    def explain_death(self, pid: int, failure: c4.Failure) -> None:
        for member in self.members:
            if member.join.pid == pid and member.end != "finished" and not member.failure:
                member.end, member.failure, member.blocked = "crashed", failure, None

    def records(self, unseen: c4.Rank) -> dict[int, c4.Rank]:
        ranks = dict.fromkeys(range(self.size), unseen)
        for rank, failure in self._never_coming.items():
            ranks[rank] = c4.Rank("crashed" if failure else "finished", failure=failure)
        return ranks | {rank: member.record() for rank, member in self.by_rank.items()}
