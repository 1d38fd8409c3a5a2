"""Confirmation, escapes, budgets and shared cores, through real runs."""

import random

import pytest
from msgspec.structs import replace

from fastci_action import prune
from fastci_action.execute import options, packing
from fastci_action.plan import reductions

pytestmark = pytest.mark.usefixtures("started_once")

LIB = {"lib.py": "def one():\n    return 1\n"}
USES = "import os, time, pytest\nfrom lib import one\n"


def test_a_test_that_needs_an_unselected_one_passes_and_that_is_remembered(checkout):
    checkout.record(
        {
            **LIB,
            "test_a.py": "import os\ndef test_prepares(): os.umask(0o123)\n",
            "test_b.py": USES + "def test_needs(): assert one() * os.umask(0) == 0o123\n",
        }
    )
    checkout.edit("lib.py", "1", "2 - 1")
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, {"test_needs"})
    assert (ended.tests["test_needs"]["outcome"], ended.tests["test_needs"]["blame"]) == (
        "passed",
        "order",
    )
    again = checkout.run()
    assert (again.status, again.tests["test_needs"]["blame"]) == (0, None)
    assert again.decided("run") == {"test_prepares", "test_needs"}


def test_order_excuses_no_failure_that_plain_pytest_has(checkout):
    checkout.record(
        {
            **LIB,
            "test_a.py": USES + "def test_pollutes(): one(), os.umask(0o123), time.sleep(1.1)\n",
            "test_b.py": USES + "def test_reads(): assert one() == 1 or os.umask(0) != 0o123\n",
        },
        "--no-reduce",
    )
    checkout.edit("lib.py", "1", "2")
    checkout.edit("test_b.py", "def test_reads():", "def test_reads(): time.sleep(0);")
    with pytest.MonkeyPatch.context() as patch:  # as if the polluter were the riskier
        patch.setattr("fastci_action.plan.order", lambda cases, *_: list(cases))
        ended = checkout.run("--jobs=1")
    assert (ended.status, ended.tests["test_reads"]["blame"]) == (1, "change")


@pytest.mark.parametrize(("collides", "status", "blame"), [(True, 0, "order"), (False, 1, "flaky")])
def test_neighbours_excuse_only_a_failure_that_recurs_beside_them(
    checkout, monkeypatch, collides, status, blame
):
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda *given: pack(*given[:-1], startup=1e-6))
    monkeypatch.delenv("OMP_NUM_THREADS")
    trouble = "os.getenv('OMP_NUM_' + 'THREADS')" if collides else "os.system('rm ../trap') == 0"
    checkout.record(
        {
            **LIB,
            "test_a.py": USES + "def test_other(): one()\n",
            "test_b.py": USES + f"def test_upset(): assert one() and not ({trouble})\n",
        }
    )
    checkout.write({"lib.py": "def one():\n    return 2\n", "../trap": ""})
    ended = checkout.run("--jobs=3")
    assert (ended.status, ended.tests["test_upset"]["blame"]) == (status, blame)


def test_flaky_and_old_failures_are_labelled_and_fail_unless_allowed(checkout):
    tests = """\
def test_old(): assert not one()
def test_flaky():
    one()
    if os.path.exists("../trap"):
        os.remove("../trap")
        assert False
"""
    checkout.record({**LIB, "test_m.py": USES + tests}, status=1)
    checkout.edit("lib.py", "1", "2 - 1")
    for allowed, status in ('"base"', 1), ('"base", "flaky"', 0):
        checkout.write(
            {"../trap": "", "pyproject.toml": f"[tool.fastci]\nallow-failures = [{allowed}]"}
        )
        ended = checkout.run("--fail-fast")
        assert ended.status == status, ended.output
        assert {name: each["blame"] for name, each in ended.tests.items()} == {
            "test_old": "base",
            "test_flaky": "flaky",
        }
    assert "allow-failures" not in ended.comment
    checkout.write({"pyproject.toml": ""})
    assert 'set allow-failures = `["base"]`' in checkout.run().comment
    assert "was flaky lately" in ended.tests["test_flaky"]["risk_factors"]
    assert "failed lately" not in ended.tests["test_flaky"]["risk_factors"]


def test_what_fail_fast_or_a_budget_leaves_out_is_deferred(checkout):
    slow = "def test_slow():\n    time.sleep(0.3)\n    assert one()\n"
    checkout.record(
        {
            **LIB,
            "test_a.py": USES + slow,
            "test_b.py": USES + "def test_quick(): assert one() == 1\n",
        }
    )
    checkout.edit("lib.py", "1", "2")
    ended = checkout.run("--fail-fast")
    assert (ended.status, ended.tests["test_quick"]["blame"]) == (1, "change")
    assert (ended.tests["test_slow"]["outcome"], ended.tests["test_slow"]["message"]) == (
        "deferred",
        "after a failure",
    )
    ended = checkout.run("--budget=0.001")
    assert (ended.status, ended.tests["test_slow"]["message"]) == (1, "over the budget")
    assert {each["outcome"] for each in checkout.plan("--budget=1m").tests.values()} == {None}


@pytest.fixture
def eager(monkeypatch):
    """Prunes tests that are too quick to be worth it."""
    monkeypatch.setattr(prune, "_CHEAP_SECONDS", 0)
    monkeypatch.setattr(prune, "_LEAST_SAVING_SECONDS", 0)
    monkeypatch.setattr(prune, "_SECOND_RUN_ODDS", 0)


@pytest.mark.parametrize(
    ("body", "seconds", "is_pruned"),
    [
        ("return x + x", 15, True),
        ("return x + x if x else 0", 15, False),
        ("if x < 0:\n        raise ValueError\n    return x * 2", 15, False),
        ("if x < 0:\n        raise ValueError\n    return x * 2", 25, True),
    ],
)
def test_pruning_around_a_branch_must_pay_for_a_second_start(
    checkout, monkeypatch, body, seconds, is_pruned
):
    def with_known_times(selected, evidence, protected):
        tests = {t: replace(each, seconds=seconds) for t, each in evidence.tests.items()}
        snapshot = replace(evidence.snapshot, startup_seconds=10)
        return prune.prune(selected, replace(evidence, tests=tests, snapshot=snapshot), protected)

    monkeypatch.setattr(reductions, "prune", with_known_times)
    tests = """\
        import pytest
        from lib import scale
        @pytest.mark.parametrize("seed", [1, 2])
        def test_scale(seed): assert scale(5) == 10
        """
    checkout.record({"lib.py": "def scale(x):\n    return x * 2\n", "test_m.py": tests})
    checkout.edit("lib.py", "return x * 2", body)
    assert len(checkout.plan().decided("pruned")) == is_pruned


@pytest.mark.usefixtures("eager")
def test_only_tests_with_the_same_checks_stand_in_and_an_escape_ends_that(checkout):
    tests = """\
        import time
        from lib import scale
        def body(number):
            time.sleep(0.01 * number)
            assert scale(number) != 4 * 7
        def test_small(): body(5)
        def test_large(): body(7)
        def test_largest(): body(11)
        def test_own_check(): assert scale(1) > 0
        def test_other_check(): assert scale(2) > 1
        """
    checkout.record({"lib.py": "def scale(x):\n    return x * 2\n", "test_m.py": tests})
    checkout.edit("lib.py", "    return", "    if x >= 0:\n        x += 0\n    return")
    assert checkout.plan().decided("pruned") == {"test_large"}
    assert not checkout.run().decided("pruned")  # it might have been the one to pass the `if` by

    checkout.write({"lib.py": "def scale(x):\n    return x * 4\n"})
    ended = checkout.run()
    assert (ended.status, ended.decided("pruned")) == (0, {"test_large"})
    recorded = checkout.fastci("record")
    assert (recorded.status, "test_large escaped" in recorded.output) == (1, True)
    checkout.write({"lib.py": "def scale(x):\n    return x * 3\n"})
    checkout.commit()
    assert checkout.fastci("record").status == 0
    checkout.edit("lib.py", "3", "2")
    plan = checkout.plan("--base=HEAD")
    assert (plan.decided("pruned"), plan.tests["test_large"]["escapes"]) == (set(), 1)


def test_a_parameter_that_differs_in_kind_is_not_pruned(checkout, eager):
    tests = """\
        import pytest, time
        from lib import shard
        @pytest.mark.parametrize("n", [8, 12, 13, 16, 20, 24, 32])
        def test_shard(n): assert time.sleep(0.1 * (n > 8)) or shard({"n": n}) * 4 >= n
        """
    library = "def shard(data):\n    return -(-data['n'] // 4)\n"
    checkout.record({"lib.py": library, "test_m.py": tests})
    checkout.edit("lib.py", "-(-data['n'] // 4)", "data['n'] // 4")
    ended = checkout.run()
    assert (ended.status, ended.tests["test_shard[13]"]["outcome"]) == (1, "failed")
    assert len(ended.decided("pruned")) >= 3
    checkout.edit("lib.py", "data['n'] // 4", "{20: 0}.get(data['n'], 99)")
    assert "test_shard[20]" in checkout.plan().decided("run")


def test_representatives_differ_in_each_way_that_all_do():
    for seed in range(200):
        chance = random.Random(seed)
        unit = chance.choice([1, 2, 4, 6])
        inputs = {
            str(test): {
                "size": unit * chance.randrange(-1, 20) + (chance.random() < 0.1),
                "rate": chance.choice([0.0, 0.1, 0.5, 1.0, 2.5]),
                "type": chance.choice("abc"),
            }
            for test in range(chance.randrange(1, 30))
        }
        kept = prune.representatives(inputs)
        questions = [
            *(lambda each, d=d: each["size"] % d != 0 for d in range(2, 13)),
            *(lambda each, n=n: each["size"] > n for n in range(-7, 120)),
            *(lambda each, n=n: each["size"] < n for n in range(-7, 120)),
            *(lambda each, t=t: each["type"] == t for t in "abc"),
            lambda each: each["size"] == 0,
            lambda each: each["size"] < each["rate"],
            lambda each: each["rate"] == 1,
            lambda each: 0 < each["rate"] < 1,
        ]
        for question in questions:
            assert any(map(question, inputs.values())) == any(question(inputs[t]) for t in kept)
    assert len(prune.representatives({str(n): {"size": 4 * n} for n in range(2, 30)})) <= 3


def test_a_hung_test_is_stopped_by_its_recorded_time_and_shows_where(checkout, monkeypatch):
    checkout.record({**LIB, "test_m.py": USES + "def test_hangs(): one()\n"})
    monkeypatch.setattr(options, "_LEAST_LIMIT_SECONDS", 1)
    checkout.edit("lib.py", "return 1", "while True: pass")
    ended = checkout.run()
    assert ended.report["coverage"]["uncovered"] == {}
    test = ended.tests["test_hangs"]
    assert (test["outcome"], test["blame"], test["location"]) == ("failed", "change", "lib.py:2")
    assert "test-timeout" in test["message"]


def test_tests_share_cores_unless_they_may_collide(checkout, monkeypatch):
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda *given: pack(*given[:-1], startup=1e-6))
    bodies = {
        "free": "pass",
        "port": "os.environ['MASTER_PORT'] = '29500'",
        "same_port": "os.environ['MASTER_PORT'] = '29500'",
        "writer": "open('../shared', 'w').close()",
    }
    test = "def test_%s():\n    %s\n    time.sleep(0.05)\n    open(os.path.abspath('../%s'), 'w').write(str(one() * os.getpid()))\n"
    checkout.record({**LIB, **{f"test_{n}.py": USES + test % (n, b, n) for n, b in bodies.items()}})
    checkout.edit("lib.py", "1", "2 - 1")

    def processes(jobs):
        assert checkout.run(f"--jobs={jobs}").status == 0
        return [(checkout.root.parent / name).read_text() for name in bodies]

    free, port, same_port, writer = processes(4)
    assert (port, len({free, port, writer})) == (same_port, 3)
    assert len(set(processes(1))) == 1

    checkout.git("switch", "--quiet", "--discard-changes", "main")
    checkout.git("branch", "-D", "topic")
    checkout.record({"conftest.py": "open('../log', 'w').close()\n"})
    checkout.edit("lib.py", "1", "2 - 1")
    assert len(set(processes(4))) == 1


def test_a_hang_on_real_gpus_is_diagnosed_from_the_ranks_dumps(checkout):
    test = """\
        import json, os
        def test_times_out():
            for rank, count in enumerate((2, 2, 1)):
                entries = [
                    {"process_group": ["0", "default_pg"], "pg_id": 0, "collective_seq_id": number,
                     "p2p_seq_id": 0, "is_p2p": False, "profiling_name": "nccl:all_reduce",
                     "input_sizes": [[4]], "output_sizes": [[4]], "input_dtypes": ["Float"],
                     "retired": number == 1}
                    for number in range(1, count + 1)
                ]
                dump = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries}
                with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + str(rank), "w") as file:
                    json.dump(dump, file)
            raise RuntimeError("Watchdog caught collective operation timeout")
        """
    checkout.commit({"test_m.py": test})
    (found,) = checkout.run().tests["test_times_out"]["diagnoses"]
    assert (found["kind"], found["ranks"]) == ("hang", [2])


@pytest.mark.usefixtures("eager")
def test_pruned_tests_run_before_the_floor_on_coverage_fails_a_run(checkout):
    tests = """\
        import pytest, time
        from lib import scale
        @pytest.mark.parametrize("seed", [5, 6])
        def test_scale(seed): time.sleep(0.3 * (seed - 4)), scale(seed)
        """
    options = "-p pytest_cov.plugin --cov=lib --cov-branch --cov-fail-under=100"
    files = {"lib.py": "def scale(x):\n    return x\n", "test_m.py": tests}
    checkout.record({**files, "pytest.ini": f"[pytest]\naddopts = {options}"}, "--no-reduce")
    checkout.edit("lib.py", "    return", "    for _ in range(x % 2):\n        break\n    return")
    assert checkout.plan().decided("pruned") == {"test_scale[6]"}
    ended = checkout.run()
    assert (ended.status, ended.decided("pruned")) == (0, set()), ended.output
    assert "in full, for coverage" in ended.output
