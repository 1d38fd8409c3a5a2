from itertools import groupby

from cluster_model import Collective, DeviceUse, Finding

JOB = "healthy nccl_rules"


def test_it_passes_without_a_diagnosis(job, scenario):
    assert job.error(scenario) is None
    assert job.diagnoses(scenario) == []
    assert job.of(Finding, scenario) == []


def test_gloo_is_left_alone(job):
    assert job.of(Collective, "gloo_alone") == []
    assert len(job.of(Collective, "one_group_has_two_backends")) == 1


def test_a_collective_is_counted_once_with_its_own_ranks(job):
    seen = job.of(Collective, "subgroups_make_different_numbers_of_calls")
    assert sorted((c.operation, c.ranks, c.bytes) for c in seen) == [
        ("all_reduce", (0, 1), 4),
        ("all_reduce", (2, 3), 4),
        ("all_reduce", (2, 3), 4),
    ]


def test_a_send_and_its_receive_are_counted_once(job):
    seen = sorted((c.operation, c.ranks) for c in job.of(Collective, "a_ring_is_batched"))
    assert seen == [("send_recv", (0, 1)), ("send_recv", (1, 2)), ("send_recv", (2, 0))]


def test_needless_or_missing_averaging_shows_in_the_count(job):
    for name, count in ("wasteful", 4), ("frugal", 1), ("unwrapped", 0):
        assert [c.operation for c in job.of(Collective, name)].count("all_reduce") == count


def test_events_of_different_kinds_are_in_the_order_in_which_they_happened(job):
    scenarios = [name for name, _ in groupby(event.session for event in job.events)]
    first, second = "subgroups_make_different_numbers_of_calls", "a_ring_is_batched"
    assert scenarios.count(first) == scenarios.count(second) == 1
    assert isinstance(job.of(object, first)[0], DeviceUse)
    assert isinstance(job.of((DeviceUse, Collective), first)[-1], Collective)
