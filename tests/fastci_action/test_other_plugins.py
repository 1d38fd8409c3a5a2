"""Plugins that judge a whole session. A run of a part must end as the whole would."""

import pytest

pytestmark = pytest.mark.usefixtures("quick_pytest")
LIB = {"lib/__init__.py": "", "lib/m.py": "def one():\n    return 1\ndef two():\n    return 2\n"}
USES = "import pytest\nfrom lib.m import *\n"


def recorded_with(checkout, options, files):
    settings = {"pytest.ini": f"[pytest]\naddopts = {options}\n", ".gitignore": ".coverage\n"}
    checkout.record({**LIB, **settings, **files})
    checkout.edit("lib/m.py", "return 1", "return 2 - 1")


def test_only_a_snapshot_whose_test_is_gone_is_unused(checkout):
    def stored(*pairs):
        return "# serializer version: 1\n" + "".join(
            f"# name: {n}\n  {v}\n# ---\n" for n, v in pairs
        )

    other = "def test_other(snapshot): assert two() == snapshot\n"
    files = {
        "test_a.py": USES + "def test_one(snapshot): assert one() == snapshot\n",
        "test_b.py": USES + other + "def test_two(snapshot): assert two() == snapshot\n",
        "__snapshots__/test_a.ambr": stored(("test_one", 1)),
        "__snapshots__/test_b.ambr": stored(("test_other", 2), ("test_two", 2)),
    }
    recorded_with(checkout, "-p syrupy", files)
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, {"test_one"}), ended.output
    checkout.edit("test_b.py", other, "")
    ended = checkout.run()
    assert (ended.status, "unused" in ended.report["errors"][0]) == (1, True)


def test_a_plugin_that_chooses_among_the_collected_tests_sees_them_all(checkout):
    files = {f"test_{name}.py": USES + f"def test_{name}(): assert two()\n" for name in "abc"}
    files["test_d.py"] = USES + "def test_d(): assert one()\n"
    recorded_with(checkout, "-p pytest_split.plugin --splits 2 --group 2", files)
    ended = checkout.run()
    assert (ended.status, ended.tests["test_d"]["outcome"]) == (0, "passed"), ended.output


def test_tests_with_a_place_keep_it(checkout):
    test = "@pytest.mark.order({})\ndef test_{}():\n    import time; time.sleep({}); one(); open('../order', 'a').write('{}')\n"
    files = {
        "test_a.py": USES + test.format(2, "a", 0, "a"),
        "test_b.py": USES + test.format(1, "b", 0.1, "b"),
    }
    recorded_with(checkout, "-p pytest_order.plugin", files)
    assert checkout.run().status == 0
    assert (checkout.root.parent / "order").read_text() == "baba"


@pytest.mark.parametrize(
    ("options", "settings"),
    [("--cov-fail-under=80", ""), ("--cov-branch", "[report]\nfail_under = 80\n")],
)
def test_the_projects_floor_holds_for_the_heads_coverage(checkout, options, settings):
    files = {
        ".coveragerc": settings,
        "scripts/unmeasured.py": "A = 1\n" * 20,
        "test_m.py": USES + "def test_one(): assert one()\ndef test_two(): assert two()\n",
    }
    recorded_with(checkout, f"-p pytest_cov.plugin --cov=lib {options}", files)
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, {"test_one"}), ended.output

    checkout.write({"lib/untested.py": "import os\nif os.sep:\n    A = 1\n"})
    child = "subprocess.check_call([sys.executable, '-m', 'lib.untested'])"  # pytest-cov sees none
    checkout.write({"test_child.py": f"import subprocess, sys\ndef test_child(): {child}"})
    total = "44.44" if settings else "57.14"  # as pytest-cov has it
    for ended in (checkout.run(), checkout.fastci("record")):
        assert (ended.status, f"Coverage is {total}%, below" in ended.output) == (1, True)


def test_shards_are_held_to_the_floor_together(checkout):
    files = {
        f"test_{name}.py": USES + f"def test_it(): assert {name}()\n" for name in ("one", "two")
    }
    recorded_with(checkout, "-p pytest_cov.plugin --cov=lib --cov-fail-under=100", files)
    checkout.edit("lib/m.py", "return 2\n", "return 1 + 1\n")

    def merged():
        for number in (1, 2):
            shard = "--shard", f"{number}/2", "--json", f"../{number}.json"
            assert checkout.fastci("run", "--base", "main", *shard).status == 0
        return checkout.fastci("merge", "../1.json", "../2.json")

    assert merged().status == 0
    checkout.write({"lib/untested.py": "A = 1\n"})
    assert "Coverage is 80.00%, below" in merged().output
