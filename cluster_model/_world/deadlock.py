"""Whether a world in which every rank is blocked would be stuck on real GPUs too."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from cluster_model._events import Fault
from cluster_model._protocol import Reply
from cluster_model._world.rank import Rank

# The first look may predate the last rank's blocking, and a store takes in a new key between two.
_FRUITLESS_LOOKS = 3


class SuspectedDeadlock:
    """A deadlock that may be the simulation's own, since a real host does not block in `wait()`.

    It is put to the test by letting hosts go on. Those at a `wait()` go first, and lose nothing.
    Then those at a kernel that needs a result: it computes nonsense, which a host cannot see
    without blocking. The deadlock is real if all block for good before an awaited work finishes.
    """

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self.tainted_at: str | None = None  # where values first became nonsense
        self.awaited: set[tuple[Rank, int]] = set()

    def let_run_ahead(self, ranks: Collection[Rank]) -> bool:
        """False if no host could go on."""
        blocked = {each: each.blocked for each in ranks if each.blocked and not each.end}
        self.awaited |= {(each, each.awaited.issue.work) for each in blocked if each.awaited}
        for waiter in "stream", "kernel":
            if movers := [each for each in blocked if blocked[each].waiter == waiter]:
                if waiter == "kernel" and (part := movers[0].awaited):
                    self.tainted_at = self.tainted_at or part.operation.location or "an operation"
                for each in movers:
                    each.reply(Reply(blocked[each].work, done=False))
                return True
        return False


def waiting_on_store(ranks: Collection[Rank]) -> dict[Rank, str]:
    """With the folder that lists who has opened that store."""
    awaited = {each: each.awaited for each in ranks if not each.end}
    return {each: p.issue.register for each, p in awaited.items() if p and p.issue.register}


def key_may_come(ranks: Collection[Rank], looks: Counter[Rank]) -> bool:
    """Whether it may be there by now, or a thread or process that the hub cannot see may set it."""
    pids = {each.join.pid for each in ranks}
    is_held = {each: not each.end or each.leave_request is not None for each in ranks}
    harmless = {each.join.pid for each in ranks if each.is_alone and is_held[each]}
    for rank, register in waiting_on_store(ranks).items():
        users: set[int] = set()
        with suppress(FileNotFoundError):
            users = set(map(int, os.listdir(register)))
        # A store that no other rank has opened is there for somebody else.
        if looks[rank] < _FRUITLESS_LOOKS or len(users & pids) < 2:
            return True
        if any(os.path.exists(f"/proc/{pid}") for pid in (users | pids) - harmless):
            return True
    return False
