"""C4D's rules, applied to the dumps of all ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from c4 import _wording as say
from c4._history import find_slip
from c4._job import Job
from c4._records import Diagnosis, Group, Operation, Rank, Stack
from c4._rules import diagnose
from c4._stalls import Snapshot, Stall, describe_blocked
from c4.dumps._dump import Dump
from c4.dumps._groups import GroupView, group_views

_NO_CULPRIT = (
    "if the job had stalled, suspect the network, or a root or reduction that differs, which dumps "
    "do not record"
)
_GLOO = "gloo records no send or receive, no failure, and no member that has yet to use a subgroup."
_SKEW = (
    "had not finished all that others had, but nobody waits: the dumps may have been taken at "
    "different moments of a running job"
)

_MOST_DRAWN = 8  # each wait graph covers the whole job

_Mismatch = tuple[Diagnosis, Collection[int]]  # with all the ranks that met in it


def diagnose_dumps(
    dumps: Mapping[int, Dump], world: tuple[int, ...]
) -> tuple[list[Diagnosis], list[str]]:
    """Diagnoses, root causes first, and notes on what the dumps leave open."""
    views = group_views(dumps, world)
    dead = {rank for view in views.values() for rank in view.dead()}
    stalls = [stall for view in views.values() for stall in (*view.stalls(), *view.transfers())]
    snapshot = Snapshot(stalls, dead)
    mismatches = [
        *filter(None, map(_group_mismatch, views.values())),
        *_unequal_transfers(stalls, dead),
    ]
    causes = snapshot.causes(explained={rank for _, met in mismatches for rank in met})
    found = _clearest(mismatches) + [_with_skipped_call(each, snapshot, views) for each in causes]
    notes = [_GLOO] if not found and any(dump.gloo for dump in dumps.values()) else []
    blocked = [stall for stall in snapshot.blocked() if _holds_all(stall, views[stall.call.group])]
    if blocked and not found:
        found = [describe_blocked(blocked, _NO_CULPRIT)]
    if not found and (behind := {rank for view in views.values() for rank in view.behind()}):
        notes.append(say.sentence(f"{say.ranks(behind)} {_SKEW}"))
    drawn = [_with_cohorts(each, snapshot, dumps) for each in found[:_MOST_DRAWN]]
    return drawn + found[_MOST_DRAWN:], notes


def _clearest(mismatches: list[_Mismatch]) -> list[Diagnosis]:
    """A tie blames both sides, so it counts only if no other verdict names one of them."""
    found, blamed = [], set[int]()
    for each, _ in sorted(mismatches, key=lambda pair: len(pair[0].ranks) == len(pair[1])):
        if blamed.isdisjoint(each.ranks):
            found.append(each)
            blamed.update(each.ranks)
    return found


def _with_cohorts(found: Diagnosis, snapshot: Snapshot, dumps: Mapping[int, Dump]) -> Diagnosis:
    def stack_of(rank: int) -> Stack:
        stacks, front = dumps[rank].stacks if rank in dumps else {}, snapshot.front(rank)
        return stacks.get(front.order[rank] if front else max(stacks, default=0), ())

    return replace(found, cohorts=snapshot.cohorts(found.ranks, stack_of))


def _mismatch(calls: Mapping[int, Sequence[Operation]], label: str = "") -> Diagnosis | None:
    found = diagnose({rank: Rank("finished", tuple(ops)) for rank, ops in calls.items()})
    return found and replace(found, message=say.sentence(found.message[:-1] + label), cohorts=())


def _group_mismatch(view: GroupView) -> _Mismatch | None:
    """Only a group's first, since later ones follow from it."""
    if claims := view.claims():
        use = (Operation("", view.key, (), 0),)
        ranks = {r: Rank("finished", use, groups=(Group(view.key, c),)) for r, c in claims.items()}
        return (replace(found, cohorts=()), claims) if (found := diagnose(ranks)) else None
    if (number := view.first_disagreement()) is None:
        return None
    met = [rank for rank, progress in view.progress.items() if number in progress.collectives]
    found = _mismatch({rank: view.history(rank, number) for rank in met}, view.label(number))
    return (found, met) if found else None


def _unequal_transfers(stalls: list[Stall], dead: set[int]) -> Iterator[_Mismatch]:
    for stall in stalls:
        trusted = (
            stall.call.is_transfer and not stall.call.sequence and dead.isdisjoint(stall.calls)
        )
        unequal = trusted and len({op.arguments for op in stall.calls.values()}) > 1
        if unequal and (found := _mismatch({rank: [op] for rank, op in stall.calls.items()})):
            yield found, list(stall.calls)


def _with_skipped_call(
    found: Diagnosis, snapshot: Snapshot, views: Mapping[str, GroupView]
) -> Diagnosis:
    """A rank that leaves out one call stalls the job at a later one."""
    if found.kind != "hang":
        return found
    stall = snapshot.missed(found.ranks[0])
    if stall.call.is_transfer or found.ranks[0] not in stall.absent:
        return found
    view, number = views[stall.call.group], stall.call.sequence
    pair = min(stall.calls), found.ranks[0]
    job = Job({rank: Rank("finished", tuple(view.history(rank, number))) for rank in pair})
    slip = find_slip(job, job.ranks[pair[0]].operations[-1], pair)
    if not slip or slip.location == found.location:
        return found
    message = f"{found.message[:-1]}; they fell out of step at the {say.call(slip.call)}"
    return replace(found, location=slip.location, message=say.sentence(message))


def _holds_all(stall: Stall, view: GroupView) -> bool:
    return len(stall.calls) == len(stall.call.members or view.members)
