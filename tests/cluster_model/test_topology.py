import json
from collections import Counter
from fractions import Fraction

import pytest

from cluster_model.topology import Design, dgx_a100, load
from forestcoll import TopologyError, solve


def links_from(topology, node):
    return {target: rate for (source, target), rate in topology.links.items() if source == node}


def test_a_single_box_has_only_nvlink():
    topology = dgx_a100(1)
    assert topology.switches == ("b0.nvs",)
    assert links_from(topology, "b0.nvs") == dict.fromkeys(topology.compute, 300)


def test_gpus_are_numbered_box_by_box_and_each_has_a_nic():
    topology = dgx_a100(3)
    assert len(topology.compute) == 24
    assert links_from(topology, topology.compute[10]) == {"b1.nvs": 300, "ib": 25}


def test_every_link_is_duplex():
    links = dgx_a100(2).links
    assert links == {(target, source): rate for (source, target), rate in links.items()}


def test_a_cluster_without_boxes_is_refused():
    with pytest.raises(ValueError, match="servers is 0, not 1 or more"):
        dgx_a100(0)


@pytest.mark.parametrize(
    ("name", "gpus", "held", "allgather"),
    [
        ("dgx-a100", None, 8, "2400/7"),
        ("DGX_A100", 9, 16, "1040/3"),
        ("dgx-h100", 16, 16, "1600/3"),
        ("dgx-1", 8, 8, "1200/7"),
        ("mi250", 2, 16, "2400/7"),
        ("mi250", 32, 32, "5312/15"),
        ("ring", None, 8, "400/7"),
        ("torus", 16, 16, "320/3"),
        ("hypercube", 9, 16, "320/3"),
        # A non-blocking network is as good as one switch.
        *[(name, 32, 32, "800/3") for name in ("clos", "leaf-spine", "fat-tree", "rail")],
    ],
)
def test_presets_have_their_known_optimum(name, gpus, held, allgather):
    topology = load(name, gpus)
    assert (len(topology.compute), solve(topology).algbw) == (held, Fraction(allgather))


def test_each_rail_has_its_own_leaves_and_each_port_its_own_plane():
    topology = Design(network="rail", switch_ports=8, dual_port=True, server=2).build(10)
    assert links_from(topology, "b3.g1") == {"b3.nvs": 300, "leaf2": 12.5, "leaf3": 12.5}
    assert links_from(topology, "b4.g0") == {"b4.nvs": 300, "leaf4": 12.5, "leaf5": 12.5}


def test_oversubscription_takes_ports_from_the_spines():
    topology = Design(network="leaf-spine", switch_ports=12, oversubscription="2:1").build(32)
    assert Counter(name[0] for name in links_from(topology, "leaf1")) == {"b": 8, "s": 4}
    assert solve(topology).algbw == Fraction(400, 3)


def test_a_written_design_is_built_as_it_says(tmp_path):
    file = tmp_path / "lab.toml"
    file.write_text(
        '\ufeffserver = 4\r\nservers = "3"\r\nnvlink = 100\r\nnic = "100 Gb/s"\r\n'
        'links = [["b1.g2", "ib", 2.5], ["ib", "b2.g0", 0], ["b0.g0", "b1.g0", "1 GB/s"]]'
    )
    topology = load(str(file), 2)
    assert len(topology.compute) == 12
    assert links_from(topology, "b0.g0") == {"b0.nvs": 100, "ib": 12.5, "b1.g0": 1}
    assert links_from(topology, "b1.g2") == {"b1.nvs": 100, "ib": 2.5}
    assert links_from(topology, "b2.g0") == {"b2.nvs": 100}
    file.write_text('network = "Torus"\ndimensions = [3, 2, 4]\nnic = 23.98')
    assert links_from(load(str(file)), "b0.g0") == dict.fromkeys(
        ["b1.g0", "b3.g0", "b4.g0", "b8.g0", "b16.g0"], Fraction("23.98")
    )


def graph(*links, switches=()):
    return json.dumps({"compute": ["a", "b"], "switches": switches, "links": links})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.toml", "servers = 2\nnic = -25", "nic is -25.0, not a rate"),
        ("x.toml", "nvlink = nan", "nvlink is nan"),
        ("x.toml", 'nic = "400G"', "'400G', not a rate"),
        ("x.toml", "sever = 2", "nearest is .server"),
        ("x.toml", "format = 2", "format"),
        ("x.toml", "server =", "line 1|end of document"),
        ("x.toml", 'server = "dgx-b9"', "dgx-b9' is no file, nor one of dgx-a100"),
        ("x.toml", "servers = 1_000_000_000", "more than the 32,768"),
        ("x.toml", "server = 1\nservers = 1", "has 1 GPUs, and 2 are needed"),
        ("x.toml", 'links = [["b0.g0", "b0.g9", 1]]', "'b0.g9' is neither a GPU nor a switch"),
        ("x.toml", 'links = [["b0.g3", "b0.nvs", 0]]', "'b0.g3' cannot be reached"),
        ("x.toml", "dual_port = true", 'not "switch"'),
        ("x.toml", 'network = "leaf-spine"\nservers = 101', "hold 800 NICs, not 808"),
        ("x.toml", 'network = "rail"\nservers = 2\noversubscription = "1:2"', "not a ratio"),
        ("x.toml", 'network = "hypercube"\nservers = 6', "8 GPUs, not 6"),
        ("x.toml", "dimensions = [2, 2]", "only .*torus"),
        ("x.json", graph(["a", "b", 1]), "GPU 'a' cannot be reached from GPU 'b'"),
        ("x.json", graph(["a", "c", 1]), "'c' is neither"),
        ("x.json", graph(["a", "b", "fast"]), "'a' -> 'b'"),
        (
            "x.json",
            graph(["a", "s", 1], ["s", "b", 2], ["b", "a", 1], switches=["s"]),
            "switch 's' has more outflow than inflow",
        ),
        ("x.txt", "GPU0", "not NCCL's XML"),
        ("x.toml", "\n", "it is empty"),
        ("x.toml", 'network = "mesh"', "'mesh', not one of switch, clos"),
        ("x.txt", "\udcff", "not UTF-8"),
        pytest.param("x.xml", " " * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(TopologyError, match=f"{name}.*({message})"):
        load(str(tmp_path / name), 2)


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(TopologyError, match="'dgx' is no file, nor one of dgx-a100, dgx-h100"):
        load("dgx")
