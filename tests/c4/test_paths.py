import random
from collections import Counter
from itertools import pairwise, product
from statistics import fmean

import pytest
from scipy.optimize import linprog

from c4.paths import Flow, Planner, ecmp

SPINES = range(8)
LINKS = {link: 1.0 for a, s in product("abcd", SPINES) for link in ((a, s), (s, a))}


def flow(source, target, rate=1.0):
    return Flow(tuple((source, spine, target) for spine in SPINES), rate)


def loads(flows, routes):
    total = Counter()
    for each, route in zip(flows, routes, strict=True):
        assert sum(route.values()) == pytest.approx(1)
        for path, share in route.items():
            total.update(dict.fromkeys(pairwise(path), share * each.rate))
    return total


def probe_of(health):
    return lambda path: min(health.get(link, 1) for link in pairwise(path))


def least_peak(flows, health):
    """The busiest link's utilisation under the best split of every flow, by linear programme."""
    columns = [(index, path) for index, each in enumerate(flows) for path in each.paths]
    return linprog(
        [0] * len(columns) + [1],
        [
            [link in pairwise(path) for _, path in columns] + [-health.get(link, 1)]
            for link in LINKS
        ],
        [0] * len(LINKS),
        [[index == own for own, _ in columns] + [0] for index in range(len(flows))],
        [each.rate for each in flows],
    ).fun


@pytest.mark.parametrize("seed", range(12))
def test_full_leaves_get_within_two_percent_of_the_optimum_whatever_has_failed(seed):
    rng = random.Random(seed)
    health = {link: rng.choice([0, 0.1, 0.5]) for link in rng.sample(list(LINKS), seed % 4)}
    pairs = [pair for _ in SPINES for pair in zip("abcd", rng.sample("abcd", 4), strict=True)]
    flows = [flow(a, b) for a, b in rng.sample(pairs, len(pairs)) if a != b]
    planner = Planner(LINKS, probe_of(health))
    for job in range(4):
        planner.allocate(job, flows[job::4])
    placed = [(flows[job::4], planner.routes(job)) for job in range(4)]
    total = sum((loads(*each) for each in placed), Counter())
    peak = max(load / health.get(link, 1) for link, load in total.items())
    assert peak <= max(1, least_peak(flows, health)) / 0.98


def test_jobs_avoid_each_other_and_give_their_paths_back():
    planner = Planner(LINKS)
    for job in SPINES:
        planner.allocate(job, [flow("a", "b")])
    paths = [path for job in SPINES for path in planner.routes(job)[0]]
    assert sorted(paths) == list(flow("a", "b").paths)
    planner.release(5)
    planner.allocate("next", [flow("a", "c")])
    assert planner.routes("next") == [{("a", paths[5][1], "c"): 1}]


def test_load_leaves_a_failed_link_and_returns_when_it_is_repaired():
    health, flows = {}, [flow("a", "b")] * 8
    planner = Planner(LINKS, probe_of(health))
    planner.allocate("job", flows)
    for state, peak in ((0, 8 / 7), (0.5, 8 / 7.5), (1, 1)):
        health["a", 3] = state
        planner.rebalance()
        total = loads(flows, planner.routes("job"))
        assert max(total.values()) == pytest.approx(peak, rel=0.005)
        assert total["a", 3] == pytest.approx(state * peak, rel=0.01)


def test_noisy_probes_move_nothing():
    rng = random.Random(0)
    planner = Planner(LINKS, lambda _: rng.uniform(0.985, 1.015))
    planner.allocate("job", [flow("a", "b")] * 8)
    for _ in range(10):
        planner.rebalance()
        assert all(len(route) == 1 for route in planner.routes("job"))


def test_both_ports_of_both_nics_carry_half():
    paths = tuple(("nic", f"out{a}", f"in{b}", "peer") for a, b in product("LR", repeat=2))
    links = {link: 1 for path in paths for link in pairwise(path)}
    flows = [Flow(paths, 2, bonded=True)]
    planner = Planner(links)
    planner.allocate("job", flows)
    assert planner.routes("job") == [{paths[0]: 0.5, paths[3]: 0.5}]
    collisions = [max(loads(flows, ecmp(flows, seed)).values()) == 2 for seed in range(400)]
    assert fmean(collisions) == pytest.approx(0.5, abs=0.07)


def test_ecmp_collides_as_balls_in_bins_do():
    flows = [flow("a", "b")] * 8
    used = [len(loads(flows, ecmp(flows, seed))) / 16 for seed in range(300)]
    assert fmean(used) == pytest.approx(1 - (7 / 8) ** 8, abs=0.02)
    assert ecmp(flows, 1) == ecmp(flows, 1) != ecmp(flows, 2)
    assert max(loads(flows, ecmp(flows, connections=500)).values()) < 1.15


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (flow("a", "z"), r"unknown link \(0, 'z'\)"),
        (flow("a", "b", float("nan")), "rate nan"),
        (Flow((), 1), "needs a path"),
        (flow("d", "a"), "every path from 'd' to 'a' is dead"),
    ],
)
def test_a_flow_that_cannot_be_placed_is_named_and_harms_no_other(bad, message):
    planner = Planner(LINKS, lambda path: path[0] != "d")
    with pytest.raises(ValueError, match=message):
        planner.allocate("bad", [bad])
    planner.allocate("good", [flow("a", "b")])
    assert planner.routes("good") == [{("a", 0, "b"): 1}]
