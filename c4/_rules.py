"""C4D's rules for faults in a job's code."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from c4 import _wording as say
from c4._agreement import disagreeing, minority
from c4._history import Loops, find_slip, is_routine
from c4._job import Job
from c4._mismatches import after_slip, describe_mismatch
from c4._records import Cohort, Diagnosis, Failure, Group, Operation, Race, Rank

_CREATING = "init_process_group", "new_group"


def diagnose(ranks: Mapping[int, Rank], loops: Loops = lambda _: set()) -> Diagnosis | None:
    """The root cause of a job's stall, or None if there is no fault or none is certain yet.

    Nothing is certain while a rank runs, so a slow rank is never accused and the verdict does not
    depend on the order in which ranks arrived. A rank that failed when no other needed it any more
    is an ordinary failure, which its own exception explains.

    `loops` gives the loops around a location. With it, a rank that ran out of work is told from one
    that made an extra call.
    """
    if any(rank.state == "running" for rank in ranks.values()):
        return None
    job = Job(ranks)
    found = _group_clash(job) or _mismatch(job, loops) or _crash(job)
    # Any rank might have set a key, so a store explains only what nothing else does.
    for view in job.without_store_waits(), job:
        found = found or _hang(view) or _deadlock(view)
    return found and replace(found, cohorts=found.cohorts or job.cohorts(set(found.ranks)))


def describe_stall(ranks: Mapping[int, Rank], seconds: float) -> Diagnosis:
    """For a job that was ended at a time limit. It names those waited for, who may only be slow."""
    job = Job(ranks)
    busy = job.in_state("running") - set(job.awaited)
    suspects = tuple(sorted(job.without_store_waits().absent or job.absent or busy))
    doings = {n: say.doing(rank) for n, rank in job.ranks.items()}
    scene = "; ".join(say.clauses(doings))
    message = f"nothing moved for {seconds:g} s, and no cause is certain: {scene}"
    places = [ranks[n].location for n in suspects] + [op.location for op in job.awaited.values()]
    location = next(filter(None, places), None)
    return Diagnosis("hang", suspects, location, say.sentence(message), job.cohorts(set(suspects)))


def diagnose_races(races: Iterable[Race]) -> list[Diagnosis]:
    """One diagnosis for each operation that was raced with, at the first line that did so."""
    by_operation: dict[tuple[str, str | None], dict[int, Race]] = defaultdict(dict)
    for race in sorted(races, key=lambda race: race.rank):
        by_operation[race.operation.name, race.operation.location].setdefault(race.rank, race)
    found = []
    for racers in by_operation.values():
        first = racers[min(racers)]
        message = (
            f"{say.ranks(racers)} used a tensor{say.at(first.location)} before waiting for the "
            f"{say.call(first.operation)}, which may still be using it"
        )
        alike = defaultdict(list)
        for race in racers.values():
            alike[f"using the tensor{say.at(race.location)}", race.stack].append(race.rank)
        cohorts = tuple(Cohort(tuple(ranks), *use) for use, ranks in alike.items())
        found.append(
            Diagnosis("race", tuple(racers), first.location, say.sentence(message), cohorts)
        )
    return found


def _group_clash(job: Job) -> Diagnosis | None:
    """NCCL connects a group on first use, so a clash between unused groups is harmless."""
    views: dict[str, dict[int, Group]] = defaultdict(dict)
    for number, rank in job.ranks.items():
        used = {op.group_name for op in rank.operations}
        for group in rank.groups:
            if group.name in used and len(group.members) > 1:
                views[group.name][number] = group
    for view in views.values():
        if odd := minority({number: group.members for number, group in view.items()}):
            given = {n: say.members(g.members) + say.at(g.location) for n, g in view.items()}
            message = (
                "every rank must create the same groups in the same order, but for one group "
                + say.listed(say.clauses(given, "gave", "gave"))
            )
            return Diagnosis("mismatch", odd, view[odd[0]].location, say.sentence(message))
    return None


def _mismatch(job: Job, loops: Loops) -> Diagnosis | None:
    for meeting in job.meetings.values():
        if odd := disagreeing(meeting):
            return _clean_up_after_failure(meeting) or describe_mismatch(job, meeting, odd, loops)
    return None


def _clean_up_after_failure(meeting: dict[int, Operation]) -> Diagnosis | None:
    """A barrier in a `finally` block meets whatever the healthy ranks do next."""
    failures = {
        n: op.unwinding for n, op in meeting.items() if op.unwinding and op.name == "barrier"
    }
    others = {number: op for number, op in meeting.items() if number not in failures}
    if failures and others and not disagreeing(others):
        return _describe_crash(failures, others)
    return None


def _crash(job: Job) -> Diagnosis | None:
    crashed = job.in_state("crashed")
    injected = {n for n, rank in job.ranks.items() if rank.failure and rank.failure.is_injected}
    culprits = injected or crashed & job.absent
    if not culprits and job.in_state("stopped") - set(job.awaited):
        # Others were cut off in mid-run. An end with no known cause may have been the same blow.
        culprits = {number for number in crashed if job.ranks[number].failure}
    if not culprits:
        return None
    unexplained = Failure("was killed or died without an exception")
    failures = {number: job.ranks[number].failure or unexplained for number in culprits}
    # A rank may have been stopped between issuing an operation and waiting for it.
    stranded = {
        number: op
        for meeting in job.meetings.values()
        for number, op in meeting.items()
        if job.ranks[number].state == "stopped" and culprits & set(op.members) - set(meeting)
    }
    return _describe_crash(failures, job.awaited or stranded)


def _describe_crash(failures: dict[int, Failure], awaited: dict[int, Operation]) -> Diagnosis:
    culprits = tuple(sorted(failures))
    places = [failures[n].location for n in culprits] + [op.location for op in awaited.values()]
    ends = {n: failure.description + say.at(failure.location) for n, failure in failures.items()}
    effect = f"while {say.waits(awaited)}" if awaited else "which stopped the job"
    message = f"{say.listed(say.clauses(ends))}, {effect}"
    return Diagnosis("crash", culprits, next(filter(None, places), None), say.sentence(message))


def _hang(job: Job) -> Diagnosis | None:
    # A rank that was stopped might still have come.
    culprits = job.absent & job.in_state("finished")
    if not culprits:
        return None
    waiter = next(number for number, them in job.waits_for.items() if them & culprits)
    stalled = job.awaited[waiter]
    absentee = min(job.waits_for[waiter] & culprits)
    slip = find_slip(job, stalled, (waiter, absentee))
    skipped, location = (slip.call, slip.location) if slip else (stalled, stalled.location)
    verb = "matching" if stalled.is_transfer else "joining"
    if stalled.backend == "store":
        verb = "setting the key for"
    if all(say.call(op) == say.call(skipped) for op in job.awaited.values()):
        effect = say.where(job.awaited)
    else:
        effect = f"so {say.waits(job.awaited)}"
    message = f"{say.ranks(culprits)} finished without {verb} the {say.call(skipped)}, {effect}"
    if stalled.connects and stalled.is_batched:
        message += "; a batch that is a group's first use needs all of the group's ranks"
    cohorts = job.cohorts(culprits, parted_at=skipped if slip else None)
    return Diagnosis("hang", tuple(sorted(culprits)), location, say.sentence(message), cohorts)


def _deadlock(job: Job) -> Diagnosis | None:
    cycle = _in_cycles(job.waits_for)
    if not cycle:
        return None
    awaited = {number: job.awaited[number] for number in cycle}
    message = say.cycle({number: say.call(op) for number, op in awaited.items()})
    for number, op in awaited.items():
        if slip := find_slip(job, op, (number, min(job.waits_for[number]))):
            return after_slip(job, slip, "deadlock", cycle, message[0].lower() + message[1:])
    strays = [op for number, op in awaited.items() if not is_routine(job.ranks[number], op)]
    first = max([*strays, *awaited.values()], key=lambda op: op.backend == "store")
    return Diagnosis("deadlock", cycle, first.location, message + _rule_of_nccl(job, awaited))


def _rule_of_nccl(job: Job, awaited: dict[int, Operation]) -> str:
    """Why calls that seem to match do not."""
    calls = [op for op in awaited.values() if op.backend == "nccl"]
    batched = {op.group_name for op in calls if op.is_batched}
    if any(op.group_name in batched and op.is_between_pair for op in calls):
        return " Without `device_id`, a send or receive in a batch matches only one in a batch."
    if any(op.connects and op.name not in _CREATING for op in calls):
        return " The first call of a group, or of a pair of ranks, blocks until all have come."
    if any(job.ranks[number].queued for number, op in awaited.items() if op.is_transfer):
        return " Sends and receives that share a stream run one after another, unless batched."
    return ""


def _in_cycles(edges: dict[int, set[int]]) -> tuple[int, ...]:
    """What is left of a graph without the nodes that only lead into a cycle, or out of one."""
    reverse: dict[int, set[int]] = defaultdict(set)
    for source, targets in edges.items():
        for target in targets:
            reverse[target].add(source)
    return tuple(sorted(set(edges) - _sortable(edges) - _sortable(reverse)))


def _sortable(edges: Mapping[int, set[int]]) -> set[int]:
    sorter, done = TopologicalSorter(edges), set[int]()
    with suppress(CycleError):  # the sorter still yields all that the cycles do not block
        sorter.prepare()
    while ready := sorter.get_ready():
        done.update(ready)
        sorter.done(*ready)
    return done
