"""Each folder holds what one version of the formats stored. Never edit them: add the next."""

import json
import os
import shutil
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import msgspec
import pytest

from cluster_model.topology import load
from fastci_action.errors import UserError
from fastci_action.evidence.model import Actor
from fastci_action.evidence.store import Store
from fastci_action.record.parts import merge_parts
from fastci_action.replay.model import Replay
from fastci_action.report.files import read_report
from fastci_action.report.markdown import render
from fastci_action.shards.model import Shard, read_share
from fastci_action.source.lines import numbers_in
from forestcoll import solve


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("1"), tmp_path / "stored")


def holds(now, then):
    """Later versions may add fields."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_whole(value, file):
    assert holds(json.loads(msgspec.json.encode(value)), json.loads(file.read_bytes()))


@pytest.mark.parametrize("is_part", [False, True], ids=["store", "part"])
def test_evidence_and_history(stored, is_part):
    folder = stored / "merged" if is_part else stored
    if is_part:
        assert not merge_parts([stored / "part"], folder).errors
    with closing(Store(folder)) as store:
        (suite,) = store.recorded_suites()
    with closing(Store(folder, suite)) as store:
        evidence = store.evidence()
        outcomes = [each.outcome for each in evidence.tests.values()]
        assert outcomes == ["passed", "passed", "failed"]
        double = Actor("test", "test_lib.py::test_double")
        (ran,) = (u for u in evidence.uses["lib.py"] if (u.actor, u.how) == (double, "ran"))
        assert 11 in numbers_in(ran.lines)
        assert [caller.path for _, caller in evidence.calls["lib.py"]] == ["test_lib.py"] * 3
        assert evidence.calibrations["test_lib.py::test_train"].workload["steps"][0] == 128
        assert {test: each.failures for test, each in store.history().items()} == {
            "test_lib.py::test_broken": 1
        }
        assert b"return x * 2" in store.source(evidence.snapshot.files["lib.py"])


def test_a_report(stored):
    report = read_report(stored / "report.json")
    assert_whole(report, stored / "report.json")
    assert "Rank 1 finished without joining the all_reduce" in render(report)


def test_a_replay(stored):
    file = stored / "replay.json"
    assert_whole(msgspec.json.decode(file.read_bytes(), type=Replay), file)


def test_a_split(stored):
    assert_whole(read_share(Shard(1, 2), stored / "split.json").split, stored / "split.json")


READERS = {
    "report.json": read_report,
    "split.json": lambda file: read_share(Shard(1, 2), file),
    "part/part.json": lambda file: merge_parts([file.parent], file.parent / "merged"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_later_format_is_named_whatever_its_fields(stored, name):
    (stored / name).write_text('{"tests": 3, "seconds": {}, "format": 2}')
    with pytest.raises(UserError, match="has format 2, and this FastCI reads 1"):
        READERS[name](stored / name)


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused_unread(stored, name):
    os.truncate(stored / name, 1 << 36)
    with pytest.raises(UserError, match="256 MiB"):
        READERS[name](stored / name)


def test_topologies(stored):
    design = load(str(stored / "design.toml"))
    assert (len(design.compute), design.links["b3.g0", "b3.nvs"]) == (32, Fraction(25, 2))
    assert solve(load(str(stored / "topology.json"))).algbw == Fraction(75, 4)


def test_a_schedule_still_runs(stored):
    from concurrent.futures import ThreadPoolExecutor
    from queue import Queue

    import torch

    from forestcoll.executor import Executor

    schedule = json.loads((stored / "schedule.json").read_bytes())
    wires = {(a, b): Queue() for a in range(3) for b in range(3)}

    def rank(own):
        def exchange(sends, receives):
            for peer, tensor in sends.items():
                wires[own, peer].put(tensor.clone())
            for peer, tensor in receives.items():
                tensor.copy_(wires[peer, own].get(timeout=60))

        return Executor(schedule, rank=own, exchange=exchange).run(torch.arange(6) + own).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [[3, 6, 9, 12, 15, 18]] * 3
