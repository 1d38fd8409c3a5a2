"""Damaged input gives a result or a clear refusal, and the undamaged sample is accepted.

FUZZ_EXAMPLES=5000 makes it a long search.
"""

import json
import os
import pickle
import re
import shutil
from argparse import ArgumentTypeError
from contextlib import closing, nullcontext, suppress
from functools import wraps
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, example, given, settings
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


def damaged_json(text):
    return damaged_values(text).map(json.dumps) | damaged_text(text)


@st.composite
def damaged_bytes(draw, content):
    changed, rng = bytearray(content), draw(st.randoms(use_true_random=False))
    for _ in range(3):
        changed[rng.randrange(len(changed))] = rng.randrange(256)
    return bytes(changed)


def fuzzed(sample, damaged, *refusals):
    """Gives the test the `sample` as its `text`, and then damaged ones, which may be refused."""

    def decorate(test):
        @wraps(test)
        def tolerant(text, **fixtures):
            with nullcontext() if text == sample else suppress(*refusals):
                test(text=text, **fixtures)

        return fuzz(example(text=sample)(given(text=damaged(sample))(tolerant)))

    return decorate


def stored(name):
    return (SAMPLES / name).read_text()


STORE = (SAMPLES / "evidence.sqlite").read_bytes()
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


@fuzzed(SETTINGS, damaged_text, UserError)
def test_settings(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    assert load_settings(tmp_path).gpus >= 1


@pytest.mark.parametrize("suffix", ["json", "toml", "xml", "txt"])
def test_topologies(tmp_path, suffix):
    samples = {"json": stored("topology.json"), "toml": stored("design.toml"), "xml": XML}
    solved = []

    @fuzzed(
        samples.get(suffix, MATRIX),
        damaged_json if suffix == "json" else damaged_text,
        TopologyError,
    )
    def check(text):
        (file := tmp_path / f"t.{suffix}").write_text(text)
        topology = load(str(file))
        assert all(rate > 0 for rate in topology.links.values())
        if 1 < len(topology.compute) < 5 and topology.links not in solved:
            solved.append(topology.links)
            assert solve(topology).algbw > 0

    check()


@fuzzed(stored("report.json"), damaged_json, UserError)
def test_reports(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    report = read_merged([tmp_path / "report.json"])
    assert len(render(report).encode()) < 65_536
    assert render_page(report).encode().rstrip().endswith(b"</html>")
    cases = list(ElementTree.fromstring(junit_xml(report)).iter("testcase"))
    assert len(cases) >= sum(entry.decision == "run" for entry in report.tests)
    assert not any("\n" in line for line in annotations(report))


@fuzzed(stored("split.json"), damaged_json, UserError)
def test_splits(tmp_path, text):
    (tmp_path / "split.json").write_text(text)
    share = read_share(Shard(1, 2), tmp_path / "split.json")
    assert {share.split.shard_of(test) for test in (*share.split.shards, "new")} <= {1, 2}


@fuzzed(stored("part/part.json"), damaged_json, UserError)
def test_parts(tmp_path, text):
    shutil.rmtree(tmp_path / "work", ignore_errors=True)
    part = shutil.copytree(SAMPLES / "part", tmp_path / "work/part")
    (part / "part.json").write_text(text)
    merged = merge_parts([part], tmp_path / "work/store")
    assert set(merged.ran) <= merged.tests.keys() <= set(json.loads(text)["tests"])


@fuzzed(STORE, damaged_bytes, UserError)
def test_stores(tmp_path, text):
    (tmp_path / "evidence.sqlite").write_bytes(text)
    sources = []
    with closing(Store(tmp_path)) as any_suite:
        for suite in any_suite.recorded_suites():
            with closing(Store(tmp_path, suite)) as store:
                store.history()
                if evidence := store.evidence():
                    assert dict(evidence.uses).keys() == dict(evidence.calls).keys()
                    sources += map(store.source, evidence.snapshot.files.values())
    assert any(sources) or text != STORE


@fuzzed(json.dumps(DUMP), lambda text: damaged_values(text).map(json.dumps))
def test_dumps(tmp_path, text):
    (tmp_path / "rank_0").write_text(json.dumps(DUMP))
    (tmp_path / "rank_1").write_text(text)
    (tmp_path / "rank_2").write_bytes(pickle.dumps(json.loads(text)))
    findings = diagnose_folder(tmp_path)
    assert findings.ranks_read + len(findings.skipped) == 3
    assert not findings.skipped or json.loads(text) != DUMP


@fuzzed(TRACE, damaged_text, Unreadable)
def test_traces(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text)
    assert diagnose_folder(tmp_path).ranks_read >= 2


@fuzzed("slow-gpu:rank=1,step=5,factor=3", damaged_text, ValueError)
def test_faults(text):
    assert 1 < Injection.parse(text).factor <= 1000


@fuzzed("1.5m", damaged_text, ArgumentTypeError)
def test_durations(text):
    seconds, (number, unit) = duration(text), re.fullmatch(r"(.*?)([smh]?)", text.strip()).groups()
    assert seconds == float(number) * {"m": 60, "h": 3600}.get(unit, 1)


@fuzzed("2/3", damaged_text, UserError)
def test_shards(text):
    shard = parse_shard(text)
    assert [shard.number, shard.count] == list(map(int, text.split("/")))
    assert 1 <= shard.number <= shard.count
