import random
from collections import Counter

import pytest

from cluster_model.sizing import Prices, parts_for
from cluster_model.topology import Design
from forestcoll import TopologyError


@pytest.mark.parametrize("network", ["clos", "rail"])
@pytest.mark.parametrize(
    ("gpus", "switches", "cables"), [(800, (40, 20), 1600), (16_000, (800, 800, 400), 48_000)]
)
def test_forty_port_switches_at_their_limits(network, gpus, switches, cables):
    parts = parts_for(Design(network=network), gpus)
    assert (parts.switches, parts.cables, parts.optical_modules) == (switches, cables, 2 * cables)
    assert (parts.bisection, parts.oversubscription) == (gpus / 2 * 25, 1)


def test_one_more_server_takes_another_tier_or_is_refused():
    design = Design(network="clos")
    assert [len(parts_for(design, gpus).switches) for gpus in (40, 41, 801)] == [1, 2, 3]
    with pytest.raises(TopologyError, match="hold 16,000 NICs, not 16,008"):
        parts_for(design, 16_001)


def test_oversubscription_copper_and_prices():
    parts = parts_for(Design(network="clos", oversubscription=3), 1200, copper=True)
    assert (parts.switches, parts.bisection, parts.optical_modules) == ((40, 10), 5000, 800)
    assert parts.cost(Prices(switch=1000, cable=1, module=10)) == 50_000 + 1600 + 8000


def test_the_parts_are_those_of_the_graph_that_is_simulated():
    rng = random.Random(0)
    for _ in range(30):
        ports, gpus = rng.randrange(8, 14), rng.randrange(3, 25)
        network = rng.choice(["clos", "fat-tree", "rail"])
        settings = {"oversubscription": rng.choice([1, 1.5, 3]), "dual_port": rng.random() < 0.5}
        design = Design(2, network=network, switch_ports=ports, **settings)
        parts = parts_for(design, gpus)
        ends = Counter(a for a, b in design.build(gpus).links if "nvs" not in a + b)
        assert ends.total() == 2 * parts.cables
        assert max(ends.values()) <= ports
        for tier, switches in zip(("leaf", "spine", "core"), parts.switches, strict=False):
            assert sum(n for name, n in ends.items() if tier in name) <= switches * ports
