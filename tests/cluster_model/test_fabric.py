import pytest

from cluster_model.fabric import Fabric, Latency, _plans
from cluster_model.topology import dgx_a100
from forestcoll import Topology

GB = 10**9
HOP = 10e-6
BOX = range(8)
OPERATIONS = (
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"),
    *("all_to_all", "gather", "scatter", "barrier", "send_recv"),
)


def plain(topology, hop=HOP):
    return Fabric(topology, latency=Latency(0, hop, hop))


def duplex(gpus, switches, cables):
    return Topology(gpus, switches, [*cables, *[(b, a, rate) for a, b, rate in cables]])


@pytest.mark.parametrize(
    ("boxes", "operation", "gpus", "seconds"),
    [
        # One box: seven of eight shards cross one GPU's 300 GB/s of NVLink.
        (1, "all_gather", BOX, 7 / 8 / 300 + HOP),
        (1, "reduce_scatter", BOX, 7 / 8 / 300 + HOP),
        (1, "all_reduce", BOX, 2 * (7 / 8 / 300 + HOP)),
        (1, "all_to_all", BOX, 7 / 8 / 300 + HOP),
        (1, "gather", BOX, 7 / 8 / 300 + HOP),
        (1, "scatter", BOX, 7 / 8 / 300 + HOP),
        (1, "barrier", BOX, 2 * HOP),
        (1, "all_reduce", [5, 2], 2 * (1 / 2 / 300 + HOP)),
        (1, "broadcast", [5, 2], 1 / 300 + HOP),
        (1, "reduce", [5, 2], 1 / 300 + HOP),
        # Neighbours talk over NVLink, though the way through their NICs is as short.
        (2, "send_recv", [0, 1], 1 / 300 + HOP),
        (2, "send_recv", [0, 8], 1 / 25 + HOP),
        # A group of one GPU per box has only those GPUs' NICs.
        (4, "all_gather", [0, 8, 16, 24], 3 / 4 / 25 + HOP),
        # Half of each GPU's buffer leaves by its own NIC.
        (2, "all_to_all", range(16), 1 / 2 / 25 + HOP),
        # Fifteen of sixteen parts enter a box by eight NICs, then spread inside it.
        (16, "all_gather", range(128), 15 / 16 / 200 + 2 * HOP),
    ],
)
def test_time_of_one_gigabyte(boxes, operation, gpus, seconds):
    assert plain(dgx_a100(boxes)).seconds(operation, gpus, GB) == pytest.approx(seconds)


def test_a_broadcast_between_boxes_uses_every_nic():
    cluster = plain(dgx_a100(2), hop=0)
    assert cluster.seconds("broadcast", range(16), GB, root=11) == pytest.approx(1 / 200)


def test_direction_and_root_matter_on_uneven_links():
    pair = plain(Topology("ab", [], [("a", "b", 1), ("b", "a", 4)]), hop=0)
    for operation, from_a in (("broadcast", 1), ("scatter", 1 / 2)):
        assert pair.seconds(operation, [0, 1], GB, root=0) == pytest.approx(from_a)
        assert pair.seconds(operation, [0, 1], GB, root=1) == pytest.approx(from_a / 4)
    assert pair.seconds("reduce", [0, 1], GB, root=0) == pytest.approx(1 / 4)
    assert pair.seconds("gather", [0, 1], GB, root=0) == pytest.approx(1 / 2 / 4)
    assert pair.seconds("send_recv", [0, 1], GB) == pytest.approx(1)
    assert pair.seconds("send_recv", [1, 0], GB) == pytest.approx(1 / 4)


def test_equal_paths_share_the_load_and_each_gpu_on_the_way_is_a_hop():
    ring = plain(duplex(range(4), [], [(gpu, (gpu + 1) % 4, 10) for gpu in range(4)]))
    assert ring.seconds("send_recv", [0, 2], GB) == pytest.approx(1 / 20 + 2 * HOP)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_group_of_one_takes_no_time(operation):
    assert Fabric(dgx_a100(1)).seconds(operation, [3], GB) == 0


def test_a_group_is_solved_once_whatever_the_size_and_order(monkeypatch):
    calls = []

    def solve(*arguments, real=_plans.solve, **options):
        calls.append(options["gpus"])
        return real(*arguments, **options)

    monkeypatch.setattr(_plans, "solve", solve)
    cluster = Fabric(dgx_a100(1))
    cluster.seconds("all_reduce", [0, 1], 16)
    cluster.seconds("all_reduce", (1, 0), GB)
    cluster.seconds("barrier", [0, 1], 0)
    assert calls == [["b0.g0", "b0.g1"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("allreduce", [0, 1], 8), "unknown operation 'allreduce'"),
        (("all_reduce", [0, 1], 8, None, "rings"), "unknown algorithm 'rings'"),
        (("all_gather", [0, 1], 8, None, "tree"), "all_reduce alone"),
        (("all_reduce", [], 8), "at least one GPU"),
        (("all_reduce", [0, 8], 8), "no GPU 8"),
        (("all_reduce", [0, -1], 8), "no GPU -1"),
        (("all_reduce", [0, 1], -8), "-8 bytes"),
        (("broadcast", [0, 1], 8, 2), "the root, GPU 2, is not in the group"),
        (("send_recv", [0, 1, 2], 8), "a sender and a receiver"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Fabric(dgx_a100(1)).seconds(*arguments)


@pytest.mark.parametrize("operation", ["all_gather", "send_recv"])
def test_an_unreachable_gpu_is_named(operation):
    with pytest.raises(ValueError, match="GPU 'b' cannot be reached from GPU 'a'"):
        Fabric(Topology("ab", [], [])).seconds(operation, [0, 1], GB)
