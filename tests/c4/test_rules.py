import random
from collections import Counter
from dataclasses import replace

import pytest

from c4 import Cohort, Failure, Group, Operation, Race, Rank, diagnose, diagnose_races, disagreeing

SEEDS = range(200)


def call(line, members, name="all_reduce", group="world", **more):
    return Operation(name, group, tuple(members), 0, location=f"job.py:{line}", **more)


def play(programs):
    """Run each rank's blocking calls as far as they get, and return the records."""
    issued = {rank: [] for rank in programs}
    passed = dict.fromkeys(programs, 0)

    def advance(rank):
        if passed[rank] == len(programs[rank]):
            return False
        if len(issued[rank]) == passed[rank]:
            op = programs[rank][passed[rank]]
            count = Counter(earlier.channel for earlier in issued[rank])[op.channel]
            issued[rank].append(replace(op, sequence=count))
            return True
        own = issued[rank][-1]
        place = own.channel, own.sequence
        met = [op for r in own.members for op in issued[r] if (op.channel, op.sequence) == place]
        calls = {(op.is_transfer or op.name, op.arguments) for op in met}
        complete = len(met) == len(own.members) and len(calls) == 1
        passed[rank] += complete
        return complete

    while sum(map(advance, programs)):
        pass
    return {
        rank: Rank("waiting", tuple(ops), ops[-1])
        if passed[rank] < len(programs[rank])
        else Rank("finished", tuple(ops))
        for rank, ops in issued.items()
    }


def healthy_programs(chance):
    """Calls on overlapping groups, which all ranks make in one global order."""
    world = range(chance.randint(3, 9))
    subgroups = [sorted(chance.sample(world, chance.randint(3, len(world)))) for _ in range(3)]
    groups = list(enumerate([world, *subgroups]))
    drawn = [*chance.choices(groups, k=chance.randint(1, 12)), groups[0]]
    calls = [call(line, members, group=str(name)) for line, (name, members) in enumerate(drawn)]
    return {rank: [op for op in calls if rank in op.members] for rank in world}


def cases():
    """(programs, a rank, the place of one of its calls)"""
    for chance in map(random.Random, SEEDS):
        programs = healthy_programs(chance)
        rank = chance.choice(list(programs))
        yield programs, rank, chance.randrange(len(programs[rank]))


def verdict(ranks):
    found = diagnose(ranks)
    return found and (found.kind, found.ranks, found.location)


def test_healthy_jobs_are_not_accused():
    for programs, _, _ in cases():
        assert diagnose(play(programs)) is None


def test_a_rank_that_ends_early_is_blamed_and_never_its_victims():
    for programs, rank, place in cases():
        missed = {op.location for op in programs[rank][place:]}
        del programs[rank][place:]
        kind, culprits, location = verdict(play(programs))
        assert (kind, culprits) == ("hang", (rank,))
        assert location in missed


def test_a_rank_that_raises_is_blamed_at_its_own_line():
    for programs, rank, place in cases():
        del programs[rank][place:]
        ranks = play(programs)
        ranks[rank] = replace(ranks[rank], state="crashed", failure=Failure("raised", "data.py:1"))
        assert verdict(ranks) == ("crash", (rank,), "data.py:1")


def test_the_rank_with_other_arguments_is_blamed():
    for programs, rank, place in cases():
        odd = programs[rank][place] = replace(programs[rank][place], arguments="other")
        assert verdict(play(programs)) == ("mismatch", (rank,), odd.location)


def test_nothing_is_certain_while_a_rank_runs():
    for programs, rank, place in cases():
        del programs[rank][place:]
        ranks = play(programs)
        assert diagnose({**ranks, rank: replace(ranks[rank], state="running")}) is None


def test_the_order_of_the_records_does_not_matter():
    for programs, rank, place in cases():
        del programs[rank][place]
        ranks = play(programs)
        assert diagnose(ranks) is not None
        assert diagnose(ranks) == diagnose(dict(reversed(ranks.items())))


@pytest.mark.parametrize("skipped", range(5))
def test_a_skipped_call_is_found_although_a_later_one_stalls(skipped):
    calls = [call(line, range(3)) for line in range(5)]
    programs = {0: calls, 1: calls[:skipped] + calls[skipped + 1 :], 2: calls}
    assert verdict(play(programs)) == ("hang", (1,), f"job.py:{skipped}")


def test_uses_of_one_helper_are_told_apart_by_their_callers():
    calls = [call(1, range(2), caller=f"train.py:{line}") for line in (10, 20, 30)]
    assert diagnose(play({0: calls, 1: calls[::2]})).message == (
        "Rank 1 finished without joining the all_reduce at job.py:1 (called from train.py:20), "
        "so rank 0 waits in all_reduce at job.py:1 (called from train.py:30)."
    )


def from_lines(*lines, name="all_reduce", arguments="SUM"):
    """A call that the job reaches through these lines, from the outermost."""
    stack = tuple(f"job.py:{line} in step" for line in lines)
    return call(lines[-1], range(2), name, arguments=arguments, stack=stack)


def training(rank, steps):
    """Ranks rightly broadcast from different lines, and log through one helper."""
    broadcast = from_lines(10 + rank, name="broadcast")
    logs = [from_lines(20, 90, 99), from_lines(21, 90, 99), from_lines(22, 91, 99, arguments="MAX")]
    return [logs[0], broadcast, *logs[1:]] * steps


@pytest.mark.parametrize("stray", [(50,), (50, 90, 99)], ids=["direct", "through the helper"])
@pytest.mark.parametrize("count", [1, 2])
def test_stray_calls_are_blamed_at_their_own_line(stray, count):
    for chance in map(random.Random, range(20)):
        programs = {rank: training(rank, 4) for rank in range(2)}
        place = chance.randrange(4, 16)
        programs[chance.randrange(2)][place:place] = [from_lines(*stray)] * count
        found = diagnose(play(programs))
        assert "job.py:50" in found.message
        assert found.location == "job.py:50"


def test_a_deadlock_is_blamed_on_the_call_that_is_not_routine():
    programs = {rank: training(rank, 2) for rank in range(2)}
    programs[1].insert(4, replace(from_lines(50), group="other"))
    assert verdict(play(programs)) == ("deadlock", (0, 1), "job.py:50")


def test_lines_that_rightly_differ_are_not_taken_for_a_slip():
    for place in range(16):
        programs = {rank: training(rank, 4) for rank in range(2)}
        programs[0][place] = odd = replace(programs[0][place], arguments="MIN")
        found = diagnose(play(programs))
        assert found.location == odd.location
        assert "out of step" not in found.message


@pytest.mark.parametrize("length", [2, 3, 6])
def test_only_the_cycle_is_blamed_for_a_deadlock(length):
    waits_for = {rank: (rank + 1) % length for rank in range(length)} | {7: 0, 8: 7}
    programs = {rank: [call(rank, (peer, rank), "recv")] for rank, peer in waits_for.items()}
    assert verdict(play(programs)) == ("deadlock", tuple(range(length)), "job.py:0")


def test_a_failure_that_strands_nobody_is_no_fault():
    assert diagnose({0: Rank("crashed", failure=Failure("raised")), 1: Rank("finished")}) is None


def test_a_rank_that_was_stopped_might_still_have_come():
    ranks = play({0: [call(1, range(2))], 1: []})
    assert diagnose({rank: replace(ranks[rank], state="stopped") for rank in ranks}) is None


def test_groups_with_different_members_are_a_fault_only_when_used():
    members = {0: (0, 1), 1: (0, 1), 2: (2, 3), 3: (2, 3)}
    for calls, expected in (0, None), (1, ("mismatch", (0, 1, 2, 3), "job.py:7")):
        ranks = play({r: [call(8, members[r], group="1")] * calls for r in members})
        groups = {r: (Group("1", members[r], "job.py:7"),) for r in members}
        assert verdict({r: replace(ranks[r], groups=groups[r]) for r in members}) == expected


def test_uneven_splits_are_compared_pair_by_pair():
    counts = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    meeting = {
        rank: call(1, range(3), "all_to_all", sent=counts[rank], expected=[c[rank] for c in counts])
        for rank in range(3)
    }
    assert disagreeing(meeting) == ()
    assert disagreeing({**meeting, 2: replace(meeting[2], sent=(6, 0, 8))}) == (1, 2)
    assert disagreeing({**meeting, 2: replace(meeting[2], sent=(0, 0, 8))}) == (2,)


def test_a_mismatch_says_what_each_side_did():
    programs = {rank: [call(4, range(8), arguments="8 x float32")] for rank in range(8)}
    programs[2] = [call(2, range(8), "barrier")]
    assert diagnose(play(programs)).message == (
        "Rank 2 called barrier at job.py:2 while ranks 0, 1 and 3-7 called "
        "all_reduce(8 x float32) at job.py:4."
    )


def test_a_message_stays_short_however_many_ranks_differ():
    everyone = tuple(range(200))
    for size in (lambda rank: rank), (lambda rank: rank % 2):
        calls = {rank: call(1, everyone, arguments=str(size(rank))) for rank in everyone}
        found = diagnose({rank: Rank("finished", (op,)) for rank, op in calls.items()})
        assert len(found.ranks) == 200
        assert len(found.message) < 500
    assert found.message.startswith("100 ranks from rank 0 up called all_reduce(0)")


def test_ranks_that_do_the_same_share_a_cohort_and_the_culprits_come_first():
    programs = {rank: [call(1, range(3), group="left")] for rank in (0, 1)}
    ranks = play(programs | {2: [call(2, (2, 3), group="right")], 3: []})
    ranks[2] = replace(ranks[2], stack=("job.py:2 in main",))
    assert diagnose(ranks).cohorts == (
        Cohort((3,), "finished", state="finished"),
        Cohort((0, 1), "waiting in all_reduce at job.py:1", (), (2,), "waiting"),
        Cohort((2,), "waiting in all_reduce at job.py:2", ("job.py:2 in main",), (3,), "waiting"),
    )


def test_ranks_that_race_with_one_operation_share_a_diagnosis():
    operation = call(3, range(2))
    races = [Race(rank, operation, f"job.py:{line}") for rank, line in [(1, 4), (0, 4), (0, 5)]]
    assert [(d.kind, d.ranks, d.location) for d in diagnose_races(races)] == [
        ("race", (0, 1), "job.py:4")
    ]
