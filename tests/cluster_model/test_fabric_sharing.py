import math
import random

import numpy as np
import pytest

from cluster_model.fabric import Calibration, Call, Ecmp, Fabric, Latency, Timing
from cluster_model.fabric._sharing import Stream, fair_rates
from cluster_model.topology import Design, load
from forestcoll import Topology, solve

GB = 10**9
NONE = Latency(0, 0, 0)


def send(source, target, gigabytes):
    return Call("send_recv", [source, target], gigabytes * GB)


@pytest.mark.parametrize("seed", range(5))
def test_every_stream_has_a_full_link_on_which_none_is_faster(seed):
    """That is what defines max-min fairness, however the rates were found."""
    rng = np.random.default_rng(seed)
    for _ in range(40):
        capacities = rng.choice([1, 2.5, 25, 400], size=8)
        usage = rng.choice([0, 0, 0, 1, 1, 0.3], size=(rng.integers(1, 20), 8))
        usage = usage[usage.any(axis=1)]
        rates = fair_rates(capacities, [Stream(np.flatnonzero(row), row[row > 0]) for row in usage])
        spare = 1 - rates @ usage / capacities
        assert spare.min() > -1e-7
        fastest = ((usage > 0) * rates[:, None]).max(axis=0, initial=0)
        for row, rate in zip(usage, rates, strict=True):
            assert ((row > 0) & (spare < 1e-7) & (fastest <= rate * (1 + 1e-7))).any()


def test_rates_are_shared_anew_at_each_start_and_finish():
    line = Fabric(Topology("abc", [], [("a", "b", 10), ("b", "c", 4)]), latency=NONE)
    run = line.run([[send(0, 1, 8)], [send(0, 2, 8)], [send(1, 2, 8)]])
    assert run.ends == [[pytest.approx(seconds)] for seconds in (1, 4, 4)]
    # Alone for a second, at half speed for two, and alone again.
    first, second = line.run([[send(1, 2, 12), 0.5], [1, send(1, 2, 4)], []]).ends[:2]
    assert (first, second) == (pytest.approx([4, 4.5]), pytest.approx([1, 3]))


@pytest.mark.parametrize("name", ["dgx-a100", "dgx-1", "rail", "torus"])
def test_one_job_takes_what_its_calls_take_alone_and_two_alike_take_twice_that(name):
    topology = load(name, 16)
    for operation, algorithm in [
        *(("all_reduce", each) for each in ("forestcoll", "ring", "tree", "nccl")),
        ("all_to_all", "ring"),
        ("reduce", "forestcoll"),
    ]:
        fabric, call = Fabric(topology), Call(operation, range(16), GB, 3, algorithm)
        latency, transfer = fabric.timing(call)
        assert fabric.run([[call, call]]).seconds == pytest.approx(2 * (latency + transfer), 0.01)
        assert fabric.run([[call]] * 2).seconds == pytest.approx(latency + 2 * transfer, 0.01)


def test_a_ring_pays_for_each_hop_and_nccl_takes_the_tree_when_that_is_quicker():
    fabric = Fabric(load("dgx-a100", 32), latency=Latency(1000e-6, 1e-6, 100e-6))
    ring = fabric.timing(Call("all_gather", range(32), GB, algorithm="ring"))
    assert ring == pytest.approx(((1000 + 27 + 400) * 1e-6, 31 / 32 / 200))
    for size, best in ((8, "tree"), (100 * GB, "ring")):
        chosen = fabric.seconds("all_reduce", range(32), size, algorithm="nccl")
        assert chosen == fabric.seconds("all_reduce", range(32), size, algorithm=best)


@pytest.mark.parametrize("oversubscription", [1, 3])
def test_forestcoll_reaches_the_optimum_of_the_real_switches(oversubscription):
    design = Design(2, network="leaf-spine", switch_ports=8, oversubscription=oversubscription)
    topology = design.build(24)
    seconds = Fabric(topology, latency=NONE).seconds("all_gather", range(24), 1000 * GB)
    assert 1000 / seconds == pytest.approx(solve(topology).algbw, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({"network": "leaf-spine", "switch_ports": 16}, 1 / 8),
        ({"network": "fat-tree", "switch_ports": 8}, 1 / 4),
        ({"network": "fat-tree", "switch_ports": 16, "dual_port": True}, 1 / 16),
    ],
)
def test_c4p_loses_only_what_a_failed_uplink_carried_where_ecmp_loses_half(settings, lost):
    fabric = Fabric(Design(**settings).build(64), latency=NONE)
    groups = [[gpu for gpu in range(64) if gpu // 8 % 4 == job] for job in range(4)]
    jobs = [[Call("all_reduce", group, GB, algorithm="ring")] for group in groups]
    ideal = 2 * 15 / 16 / 200
    assert fabric.run(jobs).seconds == pytest.approx(ideal, rel=0.01)
    assert min(fabric.run(jobs, ecmp=Ecmp(seed)).seconds for seed in range(3)) >= 1.99 * ideal
    for factor in (2, math.inf):
        fabric.slow_link("leaf0", "spine0", factor)
        run = fabric.run(jobs)
        assert run.seconds <= ideal / (1 - lost * (1 - 1 / factor)) / 0.98
        assert run.east_west == pytest.approx(4 * 2 * (2 * 15 / 16) * GB)
    assert ("leaf0", "spine0") not in run.busy


def test_a_fit_recovers_the_factors_of_noisy_measurements():
    rng, true = random.Random(0), Calibration(2, 1.3, 0.8)
    timings = [Timing(2e-5, 2**power / 1e11) for power in range(3, 33)]
    fitted = Calibration.fit((t, true.seconds(t) * rng.uniform(0.99, 1.01)) for t in timings)
    assert fitted == pytest.approx(true, rel=0.05)
    assert Calibration().seconds(timings[9]) == timings[9].seconds
    with pytest.raises(ValueError, match="3 measurements or more, not 1"):
        Calibration.fit([(timings[0], 1)])
