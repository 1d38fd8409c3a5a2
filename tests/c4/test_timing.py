import math
import runpy
from pathlib import Path

import pytest

from c4 import Operation
from c4.timing import Suspect, Timed, Transfer, Work, diagnose_timing, stage_loads, stragglers

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/hardware_faults.py"))
Job, findings = BENCHMARK["Job"], BENCHMARK["findings"]


@pytest.mark.parametrize("factor", [1.2, 3.0, math.inf])
@pytest.mark.parametrize("part", BENCHMARK["PARTS"])
def test_each_fault_is_located_in_noisy_timings(part, factor):
    for seed in range(2):
        job = Job(seed, gpus=64, steps=20, noise=0.05)
        job.inject(part, factor)
        assert findings(job) == [job.fault.answer]


@pytest.mark.parametrize(("noise", "steps"), [(0, 3), (0.02, 5), (0.05, 20), (0.3, 20)])
def test_a_healthy_job_raises_no_alarm(noise, steps):
    assert not any(findings(Job(seed, 64, steps, noise)) for seed in range(5))


def network(slow, factor=2.0):
    return lambda a, b, size: Transfer(a, b, size, size * (factor if slow(a, b) else 1))


def ring(send, ranks=8, size=100):
    return [send(rank, (rank + 1) % ranks, size) for _ in range(5) for rank in range(ranks)]


SENDER, RECEIVER, LINK = Suspect("sender", (2,)), Suspect("receiver", (3,)), Suspect("link", (2, 3))
CAUSES = {
    SENDER: lambda a, b: a == 2,
    RECEIVER: lambda a, b: b == 3,
    LINK: lambda a, b: (a, b) == (2, 3),
}


@pytest.mark.parametrize("factor", [2.0, math.inf])
@pytest.mark.parametrize("cause", CAUSES)
def test_one_ring_is_ambiguous_until_it_is_probed(cause, factor):
    send = network(CAUSES[cause], factor)
    (unsure,) = diagnose_timing([], ring(send))
    assert unsure.suspects == (SENDER, RECEIVER, LINK)
    assert unsure.diagnosis.ranks == (2, 3)
    assert "cannot tell" in unsure.diagnosis.message
    (sure,) = diagnose_timing([], ring(send), probe=send)
    assert (sure.suspects, sure.slowdown) == ((cause,), pytest.approx(factor))


def test_a_full_matrix_needs_no_probe_and_shows_two_faults():
    send = network(lambda a, b: a == 2 or b == 5)
    traffic = [send(a, b, 100) for _ in range(5) for a in range(8) for b in range(8) if a != b]
    found = diagnose_timing([], traffic)
    assert {fault.suspects for fault in found} == {(SENDER,), (Suspect("receiver", (5,)),)}


def test_small_messages_do_not_clear_a_slow_sender():
    send = network(CAUSES[SENDER])
    small = [Transfer(a, b, 1, 1.0) for _ in range(5) for a in range(8) for b in range(8)]
    (fault,) = diagnose_timing([], ring(send) + small, probe=send)
    assert fault.diagnosis.message == (
        "Messages from rank 2 to rank 3 take 2.00 times as long as their like, as on 1 more of the "
        "connections; the fault is in rank 2's sending side."
    )


@pytest.mark.parametrize(
    ("medium", "part"), [("network", "NIC or its cable"), ("nvlink", "NVLinks")]
)
def test_the_part_is_named_for_its_medium(medium, part):
    def send(a, b, size):
        return Transfer(a, b, size, 2.0 if 2 in (a, b) else 1.0, medium)

    (fault,) = diagnose_timing([], ring(send), probe=send)
    assert fault.diagnosis.message.endswith(f"rank 2's {part}.")


def test_a_hang_without_transport_records_is_probed():
    call = Operation("all_reduce", "0", (0, 1, 2, 3), 0, location="sync.py:3")
    calls = [Timed(rank, 0, call, 1.0, None) for rank in range(4)]
    (unsure,) = diagnose_timing(calls)
    assert (unsure.syndrome, unsure.suspects) == ("communication hang", ())
    (sure,) = diagnose_timing(calls, probe=network(CAUSES[RECEIVER], math.inf))
    assert (sure.suspects, sure.diagnosis.location) == ((RECEIVER,), "sync.py:3")


def work(seconds, ranks=8, steps=20):
    return [Work(rank, step, seconds(rank, step)) for step in range(steps) for rank in range(ranks)]


def test_a_slow_gpu_is_told_from_an_overloaded_stage():
    stages = {rank: rank // 2 for rank in range(8)}
    times = work(lambda rank, step: {0: 1.2, 6: 1.6, 7: 1.6}.get(rank, 1))
    gpu, stage = stragglers(times, stages)
    assert (gpu.suspects, gpu.slowdown) == ((Suspect("gpu", (0,)),), pytest.approx(1.2))
    assert (stage.suspects, stage.slowdown) == ((Suspect("stage", (6, 7)),), pytest.approx(1.6))
    assert stage_loads(times, stages) == pytest.approx({0: 1.1, 1: 1, 2: 1, 3: 1.6})


def test_a_few_slow_steps_count_only_where_pauses_are_rare():
    def late(rank, step):
        return 2 if rank == 0 and step > 15 else 1

    def pausing(rank, step):
        return 2 if rank and (rank + step) % 20 == 0 else late(rank, step)

    assert stragglers(work(late, ranks=256))
    assert not stragglers(work(pausing, ranks=256))
    assert stragglers(work(pausing, ranks=256, steps=25))


def test_a_slowdown_must_last():
    assert not stragglers(work(lambda rank, step: 3 if rank == step % 8 else 1))
    assert not stragglers(work(lambda rank, step: 3 if rank == 0 and step < 5 else 1))
    (late,) = stragglers(work(lambda rank, step: 3 if rank == 0 and step > 15 else 1, ranks=2))
    assert late.diagnosis.ranks == (0,)
