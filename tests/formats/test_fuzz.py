"""Damaged input gives a result or a clear refusal. FUZZ_EXAMPLES=5000 makes it a long search."""

import json
import os
import pickle
import shutil
from argparse import ArgumentTypeError
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from c4.dumps import Unreadable, diagnose_folder
from cluster_model._faults.spec import Injection
from cluster_model.topology import load
from fastci_action.commands.options import duration
from fastci_action.errors import UserError
from fastci_action.evidence.store import Store
from fastci_action.project.settings import load_settings
from fastci_action.publish.workflow import annotations
from fastci_action.record.parts import merge_parts
from fastci_action.report.junit import junit_xml
from fastci_action.report.markdown import render
from fastci_action.report.merge import read_merged
from fastci_action.report.page import render_page
from fastci_action.shards.model import Shard, parse_shard, read_share
from forestcoll import TopologyError, solve

SAMPLES = Path(__file__).with_name("1")
pytestmark = pytest.mark.timeout(0 if "FUZZ_EXAMPLES" in os.environ else 120)
fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

EXTREMES = [0, -1, 2**31, 2**63, 10**30, -(10**400), 1e308, 1e-320, float("nan"), float("inf")]
LEAVES = st.sampled_from([None, True, "", "\0", "\ud800", "1/0", "a:²", [], {}, *EXTREMES])
VALUES = st.recursive(
    LEAVES | st.integers(-2, 9) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
WORDS = st.sampled_from([*map(str, EXTREMES), *'\0\n"[]=<>/.,:-²', "", "9" * 5000, "[" * 5000])


def places(value):
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def damaged_values(draw, text):
    whole = json.loads(text)
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(whole))
        parent, key = found[draw(st.integers(0, len(found) - 1))]
        parent[key] = json.loads(json.dumps(draw(VALUES)))
    return whole


@st.composite
def damaged_text(draw, text):
    for _ in range(draw(st.integers(1, 2))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(WORDS) + text[start + draw(st.integers(0, 6)) :]
    return text


def damaged_json(name):
    text = (SAMPLES / name).read_text()
    return damaged_values(text).map(json.dumps) | damaged_text(text)


SETTINGS = """[tool.fastci]
gpus = 2
pytest-args = ["-q"]
test-timeout = 1.5
commands = {a = "true"}
"""
XML = """<system version="1"><cpu numaid="0">
<pci busid="01" class="0x030200" link_speed="16 GT/s" link_width="16"><gpu dev="0" sm="80">
<nvlink target="02" count="12" tclass="0x030200"/></gpu></pci>
<pci busid="02" class="0x030200" link_speed="16 GT/s" link_width="16"><gpu dev="1" sm="80">
<nvlink target="01" count="12" tclass="0x030200"/></gpu></pci>
<pci busid="03" class="0x020700" link_speed="16 GT/s" link_width="16"><nic><net speed="200000"/></nic></pci>
</cpu></system>"""
MATRIX = """\tGPU0\tGPU1\tNIC0
GPU0\t X \tNV12\tPXB
GPU1\tNV12\t X \tSYS
NIC0\tPXB\tSYS\t X
   Link 0: 25 GB/s
"""
ENTRY = {
    "process_group": ["0", "default_pg"],
    "pg_id": 0,
    "collective_seq_id": 1,
    "p2p_seq_id": 0,
    "is_p2p": False,
    "profiling_name": "nccl:all_reduce",
    "input_sizes": [[4]],
    "output_sizes": [[4]],
    "input_dtypes": ["Float"],
    "state": "scheduled",
    "time_created_ns": 1,
    "retired": False,
    "frames": [{"name": "f", "filename": "a.py", "line": 1}],
}
DUMP = {
    "version": "2.10",
    "pg_config": {"0": {"ranks": "[0, 1, 2]", "desc": "default_pg"}},
    "pg_status": {"0": {"last_enqueued_collective": 1, "last_completed_collective": 0}},
    "entries": [
        ENTRY,
        ENTRY | {"is_p2p": True, "p2p_seq_id": 1, "profiling_name": "nccl:send 0->1"},
    ],
}
TRACE = "rank,step,optype,duration,stage\n" + "".join(
    f"{rank},{step},compute,1.{rank},0\n" for rank in range(3) for step in range(4)
)


@fuzz
@given(damaged_text(SETTINGS))
def test_settings(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    with suppress(UserError):
        assert load_settings(tmp_path).gpus >= 1


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("t.json", damaged_json("topology.json")),
        ("t.toml", damaged_text((SAMPLES / "design.toml").read_text())),
        ("t.xml", damaged_text(XML)),
        ("t.txt", damaged_text(MATRIX)),
    ],
)
@fuzz
@given(data=st.data())
def test_topologies(tmp_path, name, texts, data):
    (tmp_path / name).write_text(data.draw(texts))
    with suppress(TopologyError):
        topology = load(str(tmp_path / name))
        assert all(rate > 0 for rate in topology.links.values())
        if 1 < len(topology.compute) < 5:
            assert solve(topology).algbw > 0


@fuzz
@given(damaged_json("report.json"))
def test_reports(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    try:
        report = read_merged([tmp_path / "report.json"])
    except UserError:
        return
    assert len(render(report).encode()) < 65_536
    assert render_page(report).encode()
    assert junit_xml(report)
    assert not any("\n" in line for line in annotations(report))


@fuzz
@given(damaged_json("split.json"))
def test_splits(tmp_path, text):
    (tmp_path / "split.json").write_text(text)
    with suppress(UserError):
        share = read_share(Shard(1, 2), tmp_path / "split.json")
        assert {share.split.shard_of(test) for test in (*share.split.shards, "new")} <= {1, 2}


@fuzz
@given(damaged_json("part/part.json"))
def test_parts(tmp_path, text):
    shutil.rmtree(tmp_path / "work", ignore_errors=True)
    part = shutil.copytree(SAMPLES / "part", tmp_path / "work/part")
    (part / "part.json").write_text(text)
    with suppress(UserError):
        assert len(merge_parts([part], tmp_path / "work/store").tests) <= 3


@fuzz
@given(st.randoms(use_true_random=False))
def test_stores(tmp_path, rng):
    content = bytearray((SAMPLES / "evidence.sqlite").read_bytes())
    for _ in range(3):
        content[rng.randrange(len(content))] = rng.randrange(256)
    (tmp_path / "evidence.sqlite").write_bytes(content)
    with suppress(UserError), closing(Store(tmp_path)) as any_suite:
        for suite in any_suite.recorded_suites():
            with closing(Store(tmp_path, suite)) as store:
                store.history()
                if evidence := store.evidence():
                    assert dict(evidence.uses).keys() == dict(evidence.calls).keys()
                    list(map(store.source, evidence.snapshot.files.values()))


@fuzz
@given(damaged_values(json.dumps(DUMP)), st.booleans())
def test_dumps(tmp_path, dump, is_pickle):
    for rank, each in enumerate([DUMP, dump]):
        content = pickle.dumps(each) if is_pickle else json.dumps(each).encode()
        (tmp_path / f"rank_{rank}").write_bytes(content)
    findings = diagnose_folder(tmp_path)
    assert findings.ranks_read + len(findings.skipped) == 2


@fuzz
@given(damaged_text(TRACE))
def test_traces(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text)
    with suppress(Unreadable):
        assert diagnose_folder(tmp_path).ranks_read >= 2


@fuzz
@given(damaged_text("slow-gpu:rank=1,step=5,factor=3"), damaged_text("1.5m"), damaged_text("2/3"))
def test_arguments(fault, time, shard):
    with suppress(ValueError):
        assert 1 < Injection.parse(fault).factor <= 1000
    with suppress(ArgumentTypeError):
        assert duration(time) >= 0
    with suppress(UserError):
        assert parse_shard(shard).number >= 1
