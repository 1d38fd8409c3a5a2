import random
import re
from fractions import Fraction

import pytest

from cluster_model.topology import load
from forestcoll import TopologyError, solve

GEN4 = 'link_speed="16.0 GT/s PCIe" link_width="16"'
SKELETON = """<!-- two GPUs, out of bus order, behind one bridge -->
<system version="1"><cpu numaid="0">
  <pci busid="ffff:ff:01.0" class="0x060400" link_speed="32 GT/s" link_width="8">
    <pci busid="0004:00:00.0" class="0x030200" link_speed="32 GT/s" link_width="16"/>
    <pci busid="0101:00:00.0" class="0x020000" link_speed="8 GT/s" link_width="16"/>
  </pci></cpu>
  <cpu numaid="1"><pci busid="0001:00:00.0" class="0x030200" link_speed="32 GT/s" link_width="16"/></cpu>
</system>"""
DUMP = f"""<system version="2"><cpu numaid="0">
  <pci busid="01" class="0x060400" vendor="0x1000" device="0xc010" {GEN4}>
    <pci busid="02" class="0x060400" vendor="0x1000" device="0xc010" {GEN4}>
      <pci busid="0A" class="0x038000" {GEN4}><gpu dev="1" sm="104" gcn="910">
        <xgmi target="0b" count="4" tclass="0x038000"/><xgmi target="ff" count="1" tclass="0x038000"/>
      </gpu></pci>
    </pci>
    <pci busid="0b" class="0x038000" link_speed="" link_width="0"><gpu dev="0" sm="104" gcn="910">
      <xgmi target="0a" count="4" tclass="0x038000"/>
    </gpu></pci>
    <pci busid="0c" class="0x020700" {GEN4}><nic><net speed="100000"/><net speed="100000"/></nic></pci>
    <pci busid="0d" class="0x030000" {GEN4}/>
  </pci>
</cpu></system>"""
SWITCHED = """\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tNV12\tPXB\tSYS\tNODE\t0-31,64-95\t0\t\tN/A
GPU1\tNV12\t X \tNV12\tPXB\tSYS\tNODE\t0-31,64-95\t0\t\tN/A
GPU2\tNV12\tNV12\t X \tSYS\tPIX\tSYS\t32-63\t1\t\tN/A
NIC0\tPXB\tPXB\tSYS\t X \tSYS\tNODE\t\t

Legend:
  X    = Self
"""
MESH = """## Our server
| | GPU0 | GPU1 | GPU2 |
|---|---|---|---|
| GPU0 | X | NV1 | SYS |

| GPU1 | NV1 | X | NV2 |
| GPU2 | SYS | NV2 | X |
GPU 0: Tesla P100
   Link 0: 20.312 GB/s
"""


@pytest.fixture
def read(tmp_path):
    def cables(text, name="topo.txt", gpus=None):
        (tmp_path / name).write_bytes(text.encode())
        links = load(str(tmp_path / name), gpus).links
        assert links == {(b, a): rate for (a, b), rate in links.items()}
        return {f"{a} {b}".replace("b0.", ""): rate for (a, b), rate in links.items() if a < b}

    return cables


def test_a_skeleton_gets_the_nvlinks_of_its_generation_and_says_so(read, caplog):
    assert read(SKELETON) == {
        "g0 nvs": 450,
        "g1 nvs": 450,
        "cpu0 cpu1": 16,
        "cpu1 g0": 64,
        "cpu0 pci0": 32,
        "g1 pci0": 64,
        "nic0 pci0": 16,
    }
    assert "Assuming NICs of 100 Gb/s, H100 GPUs on an NVSwitch" in caplog.text
    assert read(SKELETON.replace('"0001:00:00.0"', '"0001" device="0x20B0"'))["g0 nvs"] == 300


def test_a_design_gives_the_rates_that_its_server_leaves_out(read, tmp_path, caplog):
    (tmp_path / "box.xml").write_text(SKELETON)
    cables = read('server = "box.xml"\nnvlink = 200\nnic = "400 Gb/s"', "lab.toml", gpus=3)
    assert (cables["g0 nvs"], cables["nic0 ib"], cables["b1.nic0 ib"]) == (200, 50, 50)
    assert not caplog.text
    assert "g0 nvs" not in read('server = "box.xml"\nnvlink = 0', "lab.toml")


def test_a_dump_lists_each_link_from_both_ends(read, caplog):
    inside = {"g0 g1": 200, "g0 pci0": 16, "g1 pci0": 32, "nic0 pci0": 32, "cpu0 pci0": 32}
    assert read(DUMP) == inside
    assert read(DUMP, gpus=4)["nic0 ib"] == 25
    assert not caplog.text


def test_all_nvswitches_of_a_dump_are_one(read):
    links = '<nvlink target="a" count="2" tclass="0x068000"/>' * 6
    gpus = "".join(f'<pci busid="{n}" {GEN4}><gpu sm="80">{links}</gpu></pci>' for n in "01")
    assert read(f"<system><cpu>{gpus}</cpu></system>")["g1 nvs"] == 300


def test_a_matrix_with_more_nvlinks_than_a_gpu_has_means_a_switch(read):
    assert read(SWITCHED) == {
        "g0 nvs": 300,
        "g1 nvs": 300,
        "g2 nvs": 300,
        "cpu0 cpu1": 16,
        **dict.fromkeys(["g0 pci0", "g1 pci0", "nic0 pci0", "cpu0 pci0"], 32),
        **dict.fromkeys(["g2 pci1", "nic1 pci1", "cpu1 pci1"], 32),
    }


def test_a_mesh_takes_the_nominal_rate_nearest_to_the_printed_one(read):
    assert read(MESH, "notes.md") == {"g0 g1": 20, "g1 g2": 40}
    with pytest.raises(TopologyError, match="3 GPUs and no NIC"):
        read(MESH, gpus=4)


def test_gpus_without_nvlink_meet_on_pcie(read, tmp_path):
    matrix = "GPU0 GPU1 GPU2\nGPU0 X PIX SYS\nGPU1 PIX X SYS\nGPU2 SYS SYS X"
    assert read(matrix).keys() == {"g0 pci0", "g1 pci0", "cpu0 pci0", "cpu0 cpu1", "cpu1 g2"}
    assert solve(load(str(tmp_path / "topo.txt"))).algbw == Fraction(3, 2) * 16


@pytest.mark.parametrize("text", [SKELETON, DUMP, SWITCHED, MESH], ids=range(4))
def test_the_way_that_a_file_was_saved_changes_nothing(read, text):
    indented = "".join("  " + line + " \r\n" for line in text.expandtabs().splitlines())
    assert read("\ufeff" + indented) == read(f"\n\n{text}".replace("\x1b", "")) == read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DUMP[:300], "not well-formed XML"),
        ("<graphs><system/></graphs>", "its root is <graphs>"),
        ("<system/>", "no GPU"),
        (DUMP.replace('count="4"', 'count="-4"'), "<xgmi> '0.': count is '-4'"),
        (DUMP.replace('"100000"', '"fast"'), "speed is 'fast'"),
        (DUMP.replace('"0A"', '"0b"'), "2 GPUs have the bus id '0b'"),
        (DUMP.replace("<cpu ", "<cpu>" + "<pci>" * 99 + "</pci>" * 99 + "</cpu><cpu "), "deep"),
        (MESH.replace("| GPU2 | SYS | NV2 | X |", ""), "row of GPU2 has 0 of its 3 cells"),
        (MESH.replace("| NV1 | X", "| NV4 | X"), "GPU1 to GPU0 is NV4, but the way back is NV1"),
        (MESH.replace("NV1 | SYS", "NV1 | OK"), "GPU0 to GPU2 cannot be 'OK'"),
        (MESH + SWITCHED, "2 matrices"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_damaged_file_is_refused(read, text, message):
    with pytest.raises(TopologyError, match=f"topo.txt: .*{message}"):
        read(text)


DESIGN = """server = 2
servers = 3
network = "rail"
switch_ports = 8
oversubscription = 1.5
dual_port = true
nvlink = 100
nic = "200 Gb/s"
links = [["b0.g0", "leaf0", 1]]"""


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xml", SKELETON), ("a.xml", DUMP), ("a", SWITCHED), ("a", MESH), ("a.toml", DESIGN)],
    ids=range(5),
)
def test_any_word_gone_wrong_gives_a_graph_or_a_clear_error(tmp_path, name, text):
    rng, words = random.Random(0), re.split(r"(\w+)", text)
    for _ in range(60):
        at = rng.randrange(1, len(words), 2)
        word = rng.choice(["", "0", "-1", "1", "999", "inf", "1e400", rng.choice(words[1::2])])
        (tmp_path / name).write_text("".join([*words[:at], word, *words[at + 1 :]]))
        try:
            outcome = load(str(tmp_path / name), 2)
        except TopologyError as error:
            outcome = str(error)
        assert str(tmp_path) in outcome if isinstance(outcome, str) else len(outcome.compute) >= 2
