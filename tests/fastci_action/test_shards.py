"""Shards against one machine as the oracle, and shadow mode."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fastci_action.evidence.model import Case, History, Recording
from fastci_action.evidence.store import Store
from fastci_action.report.files import write_json
from fastci_action.report.model import Report
from fastci_action.shards.model import Shard
from fastci_action.shards.splitting import Work, shards_needed, split

pytestmark = pytest.mark.usefixtures("quick_pytest")


def work_of(files, **fields):
    recordings = {
        f"{file}::{number}": Recording(Case(f"{file}::{number}", str(file), 0), "passed", seconds)
        for file, tests in enumerate(files)
        for number, seconds in enumerate(tests)
    }
    return Work([each.case for each in recordings.values()], recordings, **fields)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.lists(st.floats(0, 100), max_size=30), max_size=8), st.integers(1, 6))
def test_every_test_has_a_shard_and_none_is_long_beyond_need(files, count):
    work = work_of(files)
    made, lengths = split(work, count), [0, *(each for tests in files for each in tests)]
    loads = [
        sum(work.seconds(t) for t in made.shards if made.shards[t] == n + 1) for n in range(count)
    ]
    assert made.shards.keys() == work.recordings.keys()
    assert loads == pytest.approx(made.seconds)
    assert max(loads) <= 1.05 * (sum(lengths) / count + max(lengths)) + 1e-9
    assert 1 <= made.shard_of("new.py::test") <= count


def test_files_stay_whole_unless_that_is_uneven():
    assert list(split(work_of([[2, 2], [1, 3]]), 2).shards.values()) == [1, 1, 2, 2]
    assert split(work_of([[1] * 10, [2]]), 3).seconds == (4, 4, 4)


def test_a_test_stays_with_its_stand_in_and_its_predecessors():
    work = work_of([[1]] * 4, stand_ins={"0::0": "1::0"}, order_bound={"1::0", "3::0"})
    assert split(work, 4).shards == {"0::0": 1, "1::0": 1, "3::0": 1, "2::0": 2}


def test_the_work_sizes_the_matrix():
    sizes = [
        shards_needed(work_of(files), 8, 10) for files in ([], [[5] * 5], [[99, 1]], [[9] * 99])
    ]
    assert sizes == [1, 3, 2, 8]
    assert shards_needed(Work(work_of([[0] * 9]).cases, {}), 8, 10) == 8


PROJECT = {
    "lib.py": """\
        import functools
        def double(x):
            return x * 2
        def negate(x):
            return -x
        def old():
            return 3
        def new():
            return 3
        def load():
            return old()
        """,
    "conftest.py": """\
        import pytest, lib
        @pytest.fixture(scope="session")
        def three(): return lib.load()
        """,
    "test_a.py": "import lib\ndef test_a(three): assert lib.double(three) == 6\n",
    "test_b.py": "import lib\ndef test_b(three): assert lib.negate(three) == -3\n",
    "test_c.py": "import lib\ndef test_c(): assert lib.double(1) == 2\ndef test_gone(): pass\n",
}


def contents(folder):
    untimed = {name: 0 for name in Recording.__struct_fields__ if name.endswith("seconds")}
    with closing(Store(Path(folder))) as store:
        (suite,) = store.recorded_suites()
    with closing(Store(Path(folder), suite)) as store:
        found = store.evidence()
        return {
            "tests": {test: replace(each, **untimed) for test, each in found.tests.items()},
            "uses": {(path, use) for path, uses in found.uses.items() for use in uses},
            "calls": {(path, call) for path, calls in found.calls.items() for call in calls},
            "snapshot": replace(found.snapshot, time=0, startup_seconds=0),
            "sources": {store.source(each) for each in found.snapshot.files.values()},
            "history": store.history(),
        }


def test_shards_give_the_report_and_the_evidence_of_one_machine(checkout, tmp_path):
    def merged_recording(name, *options):
        parts = [tmp_path / f"{name}{number}" for number in (1, 2)]
        for number, part in enumerate(parts, 1):
            checkout.fastci("record", f"--shard={number}/2", "--part", part, *options)
        return checkout.fastci("merge", *parts, "--store", tmp_path / name)

    checkout.record(PROJECT)
    assert merged_recording("first", "--full").status == 0
    assert contents(tmp_path / "first") == contents(".fastci")

    checkout.edit("lib.py", "return old()", "return new()")
    checkout.edit("lib.py", "-x", "x\n    unreached = 1")
    checkout.edit("test_c.py", "test_gone", "test_come")
    checkout.commit()
    plan, files = tmp_path / "split.json", [tmp_path / f"{number}.json" for number in (1, 2)]
    checkout.fastci("split", "--base=main", "--max-shards=2", "--shard-time=0s", "--json", plan)
    apart = {"test_a.py::test_a": 1, "test_b.py::test_b": 2}  # so that they share a fixture's work
    assert json.loads(plan.read_text())["shards"].keys() == {*apart, "test_c.py::test_come"}
    plan.write_text(json.dumps({"seconds": [1, 1], "shards": apart}))
    for number, file in enumerate(files, 1):
        options = f"--shard={number}/2", "--split", plan, "--store", tmp_path / "first"
        checkout.fastci("run", "--base=main", "--json", file, *options)
    assert checkout.fastci("merge", *files, "--json", tmp_path / "all.json").status == 1
    merged, whole = json.loads((tmp_path / "all.json").read_text()), checkout.run().report
    for report in (merged, whole):
        report["tests"] = sorted((t["id"], t["decision"], t["outcome"]) for t in report["tests"])
        del report["coverage"]["lines"]
    assert [merged[key] for key in ("tests", "coverage")] == [whole["tests"], whole["coverage"]]

    assert "test_b.py::test_b failed" in merged_recording("second", "--split", plan).output
    checkout.fastci("record")
    assert contents(tmp_path / "second") == contents(".fastci")
    assert contents(".fastci")["history"] == {"test_b.py::test_b": History(0b11)}

    ended = checkout.fastci("merge", tmp_path / "second1", "--store", tmp_path / "half")
    assert (ended.status, "Shard 2 of 2 left no result" in ended.output) == (1, True)
    assert any(each.blind_spot for each in contents(tmp_path / "half")["tests"].values())


@pytest.mark.parametrize(
    ("shards", "status", "said"),
    [
        ([(1, 2, "a"), (2, 2, "a")], 0, "passed"),
        ([(2, 3, "a")], 1, "Shard 1, 3 of 3 left no result"),
        ([(1, 2, "a"), (2, 2, "b")], 1, "split the tests differently"),
        ([(1, 2, "a"), (1, 2, "a")], 2, "twice"),
        ([(1, 2, "a"), (2, 3, "a")], 2, "some of 3"),
    ],
)
def test_only_all_shards_of_one_split_can_pass(checkout, shards, status, said):
    files = [Path(f"{number}.json") for number in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        write_json(file, Report(verdict="passed", base="", head="a", shard=Shard(*shard), tests=()))
    ended = checkout.fastci("merge", *files)
    assert (ended.status, said in ended.output) == (status, True), ended.output


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run --base=main --shard=0/2", "no shard such as"),
        ("run --base=main --split=a.py", "needs --shard"),
        ("run --base=main --shard=1/2 --split=a.py", "not what `fastci split"),
        ("record --shard=1/2", "go together"),
        ("record --shard=1/2 --part=.", "new or empty folder"),
        ("split --json=s --shadow", "needs --base"),
        ("merge .", "not what `fastci record"),
        ("merge . a.py", "cannot be merged"),
    ],
)
def test_bad_input_is_explained(checkout, arguments, said):
    checkout.commit({"a.py": ""})
    ended = checkout.fastci(*arguments.split())
    assert (ended.status, said in ended.output) == (2, True), ended.output


def test_shadow_mode_finds_what_selection_cannot_see(checkout, arithmetic, tmp_path):
    (switch := tmp_path / "outside").touch()
    unseen = (
        f"import ctypes\ndef test_unseen(): assert not ctypes.CDLL(None).access({bytes(switch)}, 0)"
    )
    checkout.record({**arithmetic, "tests/test_unseen.py": unseen})
    checkout.edit("lib/ops.py", "* 2", "+ x")
    switch.unlink()
    ended = checkout.run("--shadow")
    assert {name: (each["outcome"], each["spared"]) for name, each in ended.tests.items()} == {
        "test_double": ("passed", None),
        "test_negate": ("passed", "unaffected"),
        "test_unseen": ("failed", "unaffected"),
    }
    assert ended.status == 1
    assert "FastCI alone would have passed, and missed 1 failure" in ended.comment
    assert "failed (missed: unaffected)" in ended.comment
    assert ended.report["shadow"]["spent"]["seconds"] < ended.report["spent"]["seconds"]


def record_apart(checkout, folder, shards, between=lambda: None):
    (folder / "split.json").write_text(json.dumps({"seconds": [1, 1], "shards": shards}))
    for number in (1, 2):
        options = "--split", folder / "split.json", "--part", folder / f"part{number}"
        checkout.fastci("record", f"--shard={number}/2", *options)
        between()
    return checkout.fastci("merge", folder / "part1", folder / "part2")


APART = {"test_m.py::test_a": 1, "test_m.py::test_b": 2, "test_m.py::test_c": 2}


def test_an_interrupted_shard_fails_the_merge(checkout, tmp_path):
    tests = "def test_a(): pass\ndef test_b(): pass\ndef test_c():\n"
    cancel = f"    import os, time; os.kill({os.getpid()}, 15); time.sleep(30)"
    checkout.commit({"test_m.py": tests + cancel})
    ended = record_apart(checkout, tmp_path, APART)
    assert (ended.status, "Shard 2/2 was interrupted" in ended.output) == (1, True), ended.output
    assert contents(".fastci")["tests"]["test_m.py::test_b"].outcome == "passed"


def test_parts_of_different_commits_do_not_merge(checkout, tmp_path):
    checkout.commit({"test_m.py": "def test_a(): pass\ndef test_b(): pass"})
    ended = record_apart(checkout, tmp_path, APART, lambda: checkout.commit({"data.txt": ""}))
    assert (ended.status, "different commits" in ended.output) == (2, True), ended.output


def test_what_differed_between_shards_counts_as_changed(checkout, tmp_path, monkeypatch):
    def set_to(value):
        monkeypatch.setenv("MODE", value)
        checkout.write({"data.json": value})

    tests = """\
        import os
        def test_a(): pass
        def test_b(): assert os.environ["MODE"] == "2"
        def test_c(): assert open("data.json").read() == "2"
        """
    set_to("1")
    checkout.commit({"test_m.py": tests})
    assert record_apart(checkout, tmp_path, APART, lambda: set_to("2")).status == 0
    set_to("1")
    assert checkout.plan().decided("run") == {"test_b", "test_c"}


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_test_parted_from_its_predecessor_is_not_recorded_as_failing(
    checkout, tmp_path, is_sharded
):
    tests = """\
        import os, lib
        def test_a(): os.umask(0o123)
        def test_b(): assert lib.one() and os.umask(0) == 0o123
        """
    checkout.commit({"test_m.py": tests, "lib.py": "def one():\n    return 1"})
    if is_sharded:
        ended = record_apart(checkout, tmp_path, APART)
    else:
        checkout.fastci("record")
        checkout.edit("lib.py", "1", "2")
        ended = checkout.fastci("record")
    assert ended.status == 0, ended.output
    after = History(after=("test_m.py::test_a",))
    assert contents(".fastci")["history"] == {"test_m.py::test_b": after}


def test_shards_record_afresh_over_a_damaged_store(checkout, tmp_path):
    checkout.record({"test_m.py": "def test_a(): pass\ndef test_b(): pass"})
    with closing(sqlite3.connect(".fastci/evidence.sqlite")) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'history'")
        (size,) = database.execute("PRAGMA page_size")
    with open(".fastci/evidence.sqlite", "r+b") as file:
        file.seek((page[0] - 1) * size[0])
        file.write(b"\xff" * size[0])
    ended = record_apart(checkout, tmp_path, APART)
    assert ended.status == 0, ended.output


def test_a_plan_is_no_result_to_merge(checkout):
    write_json(Path("a.json"), Report(verdict="passed", base="", head="a", tests=()))
    write_json(Path("b.json"), Report(verdict="planned", base="", head="a", tests=()))
    assert checkout.fastci("merge", "a.json", "b.json").status == 1
