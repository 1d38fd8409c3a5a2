import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from forestcoll.cli import main

LINKS = [["a", "s", 25], ["s", "a", 25], ["b", "s", 25], ["s", "b", 25]]
LINKS += [["c", "s", 12.5], ["s", "c", 12.5]]
STAR = {"compute": ["a", "b", "c"], "switches": ["s"], "links": LINKS}


@pytest.fixture
def forestcoll(tmp_path, monkeypatch, capsys):
    """Run the command on a topology, or on a file's bytes, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(topology, *arguments):
        content = topology if isinstance(topology, bytes) else json.dumps(topology).encode()
        (tmp_path / "in.json").write_bytes(content)
        return main(["in.json", *arguments]), *capsys.readouterr()

    return run


def with_links(*links):
    return {**STAR, "links": [*LINKS, *links]}


def test_writes_a_versioned_schedule(forestcoll, tmp_path, check_schedule):
    status, _, _ = forestcoll(STAR, "--collective", "allgather", "--json", "out.json")
    schedule = json.loads((tmp_path / "out.json").read_text())
    assert (status, schedule["format"], schedule["algbw"]) == (0, 1, "75/4")
    assert check_schedule(schedule, STAR) == 18.75


def test_the_summary_names_the_bottleneck(forestcoll):
    _, summary, _ = forestcoll(STAR, "--collective", "allreduce", "--no-overlap")
    assert "allreduce on 3 GPUs: algbw 9.375 GB/s" in summary
    assert "2/3 of the data must leave {c} at 12.5 GB/s\n  over c -> s (12.5)" in summary
    assert "2/3 of the data must enter {c} at 12.5 GB/s\n  over s -> c (12.5)" in summary


def test_the_summary_prices_the_links_of_an_overlapped_allreduce(forestcoll):
    _, summary, _ = forestcoll(STAR, "--collective", "allreduce")
    assert "algbw 12.5 GB/s" in summary
    assert re.search(r"can bring:\n  (c -> s|s -> c) \(1\)\n", summary)


def test_a_comparison_over_message_sizes(forestcoll):
    star = {**STAR, "links": [[*link[:2], 25] for link in LINKS]}
    _, summary, _ = forestcoll(star, "--collective=allreduce", "--compare", "--latency=5")
    rows = [line.split() for line in summary.splitlines()]
    assert ["forestcoll", "ring", "tree", "gain"] in rows
    # 2, 4 and 4 hops, and 4/3, 4/3 and 3/2 of the buffer through the busiest port.
    assert ["1", "MiB", "65.9", "75.9", "82.9", "1.15x"] in rows


def test_xml_falls_back_to_as_many_trees_as_fit(forestcoll, tmp_path):
    triangle = {"compute": [0, 1, 2], "links": [[0, 1, 23.98123], [1, 2, 25], [0, 2, 9], [2, 1, 9]]}
    status, summary, _ = forestcoll(
        triangle, "--collective=broadcast", "--xml=a.xml", "--json=a.json"
    )
    assert status == 0
    assert "chunks, but msccl allows 32767; using --trees-per-root 4" in summary
    assert "so few trees reach 96.9" in summary
    assert ElementTree.parse(tmp_path / "a.xml").getroot().get("nchunksperloop") == "4"
    assert json.loads((tmp_path / "a.json").read_text())["algbw"] == "2398123/75000"


def test_the_picture_keeps_names_as_text_and_marks_the_bottleneck(forestcoll, tmp_path):
    topology = json.loads(json.dumps(STAR).replace('"c"', '"<script>&\\u0000"'))
    forestcoll(topology, "--svg", "trees.svg")
    picture = ElementTree.parse(tmp_path / "trees.svg")
    assert [text.text for text in picture.iterfind(".//{*}text")].count("<script>&?") == 3
    red = [path[0].text for path in picture.iterfind(".//{*}path[@stroke='#c22']")]
    assert red == ["a > s > <script>&?", "b > s > <script>&?"]


def test_a_group_and_a_root_among_numbered_gpus(forestcoll):
    topology = {"compute": [0, 1, 2], "links": [[0, 1, 3], [1, 0, 7], [1, 2, 1]]}
    _, summary, _ = forestcoll(topology, "--collective=broadcast", "--gpus=0, 1", "--root=1")
    assert summary.startswith("broadcast on 2 GPUs: algbw 7 GB/s")


def test_one_gpu(forestcoll):
    assert forestcoll(STAR, "--gpus", "a") == (0, "allgather on 1 GPU: no data moves\n", "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(forestcoll, encoding):
    text = json.dumps(STAR, indent=1).replace("\n", "\r\n")
    assert forestcoll(text.encode(encoding)) == forestcoll(STAR)


@pytest.mark.parametrize(
    ("topology", "arguments", "message"),
    [
        (b"", [], "in.json is not a topology in JSON"),
        (b"\xff\x00\x80", [], "in.json is not a topology in JSON"),
        pytest.param(b"[" * 100_000, [], "in.json is not a topology in JSON", id="nested"),
        ({"compute": ["a"]}, [], "missing required field `links`"),
        (with_links(["a", "b"]), [], "$.links[6]"),
        ({"compute": [], "links": []}, [], "no GPU"),
        ({**STAR, "switches": ["s", "a"]}, [], "node 'a' is listed 2 times"),
        (with_links(["a", "x", 1]), [], "link 'a' -> 'x': 'x' is neither a GPU nor a switch"),
        (with_links(["a", "a", 1]), [], "link 'a' -> 'a' joins a node to itself"),
        *[
            (with_links(["a", "b", rate]), [], f"link 'a' -> 'b': the bandwidth is {rate!r}")
            for rate in (0, -1, "25", None, True, float("nan"), float("inf"), 10**400, [25])
        ],
        ({**STAR, "compute": ["a", "b", "c", "d"]}, [], "GPU 'd' cannot be reached from GPU 'a'"),
        ({**STAR, "links": LINKS[1:]}, [], "GPU 'b' cannot be reached from GPU 'a'"),
        ({**STAR, "links": LINKS[:4] + LINKS[5:]}, [], "GPU 'a' cannot be reached from GPU 'c'"),
        (with_links(["s", "a", 1]), [], "switch 's' has more outflow than inflow (62.5 GB/s in"),
        (with_links(["a", "s", 1]), ["--collective=reduce"], "'s' has more inflow than outflow"),
        (
            {"compute": [*range(1025)], "links": [[n, (n + 1) % 1025, 1] for n in range(1025)]},
            [],
            "1025 GPUs are more than the 1024",
        ),
        (STAR, ["--gpus=a,s"], "'s' is not a GPU"),
        (STAR, ["--gpus=a,a"], "GPU 'a' is in the group 2 times"),
        (STAR, ["--root=a"], "allgather has no root"),
        (STAR, ["--collective=reduce", "--gpus=a,b", "--root=c"], "the root 'c' is not one of"),
        (STAR, ["--trees-per-root=0"], "a root needs at least 1 tree, not 0"),
        (STAR, ["--multicast=a"], "'a' cannot multicast"),
        (STAR, ["--algorithm=tree"], "binary trees need --collective allreduce"),
        (STAR, ["--algorithm=ring", "--multicast=s"], "a baseline takes neither"),
        (STAR, ["--algorithm=ring", "--trees-per-root=0"], "a baseline takes neither"),
        (
            {"compute": ["a", "b"], "links": [["a", "b", 1]]},
            ["--collective=broadcast", "--compare"],
            "the ring of a broadcast must close: GPU 'a' cannot be reached",
        ),
        (STAR, ["--latency=nan"], "the latency cannot be nan"),
        (STAR, ["--svg=./in.json"], "a file of their own"),
        (STAR, ["--json=absent/out.json"], "cannot write absent/out.json"),
    ],
)
def test_bad_input_exits_2_with_one_message(forestcoll, topology, arguments, message):
    status, summary, error = forestcoll(topology, *arguments)
    assert (status, summary, error.count("\n")) == (2, "", 1)
    assert message in error


def test_an_oversized_file_is_refused_unread(tmp_path, capsys):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 40)
    assert main([str(tmp_path / "huge.json")]) == 2
    assert "128 MiB" in capsys.readouterr().err


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main([str(tmp_path / "absent.json")]) == 2
    assert "absent.json: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["--json", "/dev/stdout"]])
def test_a_reader_that_leaves_early_is_no_error(tmp_path, arguments):
    (tmp_path / "in.json").write_text(json.dumps(STAR))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "import sys, forestcoll.cli as c; sys.exit(c.main())"]
    command += ["in.json", "--svg", "trees.svg", *arguments]
    result = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert (tmp_path / "trees.svg").exists()


def test_runs_are_reproducible_and_import_nothing_heavy(tmp_path):
    gpus = [f"g{index}" for index in range(12)]
    cables = [(gpu, switch) for n, gpu in enumerate(gpus) for switch in (f"box{n // 4}", "net")]
    links = [
        [*cable[::step], 7 + index % 5] for index, cable in enumerate(cables) for step in (1, -1)
    ]
    topology = {"compute": gpus, "switches": ["box0", "box1", "box2", "net"], "links": links}
    (tmp_path / "in.json").write_text(json.dumps(topology))
    program = "import sys, forestcoll.cli as c; sys.exit(c.main() or any(map(sys.modules.get, ['networkx', 'numpy', 'scipy', 'torch'])))"
    for seed in "12":
        command = [sys.executable, "-c", program, "in.json", "--json", seed]
        subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed}, check=True
        )
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()
