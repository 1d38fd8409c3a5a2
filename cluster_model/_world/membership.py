"""Who is in a world, who has left it, and who will never come."""

from collections.abc import Collection, Mapping

import c4
from cluster_model._host.processes import is_dying
from cluster_model._world.rank import Rank


class Membership:
    def __init__(self, size: int) -> None:
        self.size = size
        self.has_nccl = False  # in any group
        self.is_bystander = False  # the injected faults are another job's
        self.by_rank: dict[int, Rank] = {}
        self._never_coming: dict[int, c4.Failure | None] = {}

    @property
    def members(self) -> Collection[Rank]:
        return self.by_rank.values()

    @property
    def present(self) -> list[Rank]:
        return [rank for rank in self.members if not rank.end]

    @property
    def is_full(self) -> bool:
        return len(self.members) == self.size

    @property
    def is_still(self) -> bool:
        is_accounted_for = len(self.members) + len(self._never_coming) == self.size
        return is_accounted_for and not any(rank.is_running for rank in self.members)

    @property
    def has_failure(self) -> bool:
        return any(r.end == "crashed" for r in self.members) or any(self._never_coming.values())

    @property
    def launch(self) -> str | None:
        """The launch whose workers are this world's ranks, if they all come from one."""
        launches = {rank.join.launch for rank in self.members}
        return launches.pop() if len(launches) == 1 else None

    def is_killed_whole(self) -> bool:
        """As by a signal to the launcher's process group, for which no rank is to blame."""
        ranks = [rank for rank in self.members if rank.end != "finished"]
        return len(ranks) > 1 and all(r.end == "stopped" or is_dying(r.join.pid) for r in ranks)

    def add(self, rank: Rank) -> None:
        self._never_coming.pop(rank.number, None)
        self.by_rank[rank.number] = rank
        self.has_nccl |= not rank.join.on_gloo

    def stop_expecting(self, exits: Mapping[int, c4.Failure | None]) -> bool:
        """Whether any of these is news."""
        missing = set(range(self.size)) - set(self.by_rank) - set(self._never_coming)
        gone = {rank: exits[rank] for rank in missing.intersection(exits)}
        self._never_coming |= gone
        return bool(gone)

    def explain_death(self, pid: int, failure: c4.Failure) -> None:
        for rank in self.members:
            if rank.join.pid == pid and rank.end != "finished" and not rank.failure:
                rank.end, rank.failure, rank.blocked = "crashed", failure, None

    def records(self, unseen: c4.Rank) -> dict[int, c4.Rank]:
        ranks = dict.fromkeys(range(self.size), unseen)
        for number, failure in self._never_coming.items():
            ranks[number] = c4.Rank("crashed" if failure else "finished", failure=failure)
        return ranks | {rank.number: rank.record() for rank in self.members}
