"""How often pytest starts, and that a fork of it decides as a new one would."""

import os
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

COUNTING = "open('../starts', 'a').write('.')\n"
LIB = "def one():\n    return 1\n\n\ndef two():\n    return 2\n"


def starts_of_a_run(checkout, *options):
    """With what it reported."""
    counter = checkout.root.parent / "starts"
    counter.write_text("")
    ended = checkout.run(*options)
    return len(counter.read_text()), ended


def record(checkout, tests, conftest="", **more):
    files = {"lib.py": LIB, "conftest.py": COUNTING + dedent(conftest), "test_m.py": tests}
    checkout.record(files | {f"{name}.py": text for name, text in more.items()}, "--no-reduce")


def test_a_failure_is_confirmed_without_a_second_start(checkout):
    earlier = "_ = open('../imported', 'w').close()\ndef test_earlier(): pass"
    record(checkout, "from lib import one\ndef test_one(): assert one() == 1", test_a=earlier)
    imported = checkout.root.parent / "imported"
    imported.unlink()
    checkout.edit("lib.py", "return 1", "return 2 - 1")
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.status, imported.exists()) == (1, 0, False)

    checkout.edit("lib.py", "2 - 1", "3")
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.tests["test_one"]["blame"], imported.exists()) == (1, "change", True)


def test_the_tests_after_a_crash_run_without_a_second_start(checkout):
    tests = """\
        import os, pytest
        from lib import one
        @pytest.mark.parametrize("number", range(4))
        def test_it(number):
            if one() + number in (7, 9): os._exit(3)
        """
    record(checkout, tests)
    checkout.edit("lib.py", "return 1", "return 7")
    starts, ended = starts_of_a_run(checkout, "--no-prune")
    outcomes = [ended.tests[f"test_it[{number}]"]["outcome"] for number in range(4)]
    assert (starts, outcomes) == (1, ["failed", "passed", "failed", "passed"])


@pytest.mark.parametrize(
    "conftest",
    [
        "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "import subprocess\nserver = subprocess.Popen(['sleep', '99'])",
        "import socket\nreserved = socket.socket()",
        "import fcntl\nheld = open('../lock', 'w')\nfcntl.flock(held, fcntl.LOCK_EX)",
        "import signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "import mmap\ncounter = mmap.mmap(-1, 8)",
        "import atexit\natexit.register(print)",
        "def pytest_unconfigure(): print()",
    ],
    ids=["thread", "child", "socket", "lock", "SIGCHLD", "shared memory", "atexit", "hook"],
)
def test_what_a_fork_would_lose_or_share_takes_a_new_start(checkout, conftest):
    checkout.commit({"conftest.py": COUNTING + conftest, "test_m.py": "def test_one(): assert 0"})
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.tests["test_one"]["blame"]) == (2, "change")


def test_no_test_passes_for_want_of_what_an_earlier_batch_cleaned_up(checkout):
    conftest = """\
        import pathlib, tempfile
        samples = tempfile.TemporaryDirectory()
        pathlib.Path(samples.name, "sample").touch()
        """
    tests = """\
        import os
        from conftest import samples
        from lib import one
        def test_writes(): os.environ["MODE"] = "a" * (one() - 1)
        def test_follows():
            for _ in os.walk(samples.name): assert not os.environ["MODE"]
        """
    record(checkout, tests, conftest)
    checkout.edit("lib.py", "return 1", "return 2")
    assert checkout.run().tests["test_follows"]["outcome"] == "failed"


def test_a_retry_imports_files_in_pytests_order_where_that_may_matter(checkout):
    tests = """\
        import mimetypes
        from lib import one
        KIND = mimetypes.guess_type("a.weights")[0]
        def test_kind(): assert one() and KIND == "x/weights"
        """
    record(checkout, tests, test_a="import mimetypes\nmimetypes.add_type('x/weights', '.weights')")
    checkout.edit("lib.py", "return 1", "return 2")
    ended = checkout.run()
    assert (ended.status, ended.tests["test_kind"]["outcome"]) == (0, "passed"), ended.output


@pytest.mark.parametrize(("seeding", "kinds"), [("random.seed(1)", 1), ("random.random()", 2)])
def test_a_retry_draws_the_numbers_that_a_new_pytest_would(checkout, seeding, kinds):
    tests = """\
        import os, random
        from lib import one
        def test_one():
            try: os.wait()
            except ChildProcessError: print(random.random(), file=open("../drawn", "a"))
            assert one() == 1
        """
    record(checkout, tests, f"import random\n{seeding}")
    (drawn := checkout.root.parent / "drawn").unlink()
    checkout.edit("lib.py", "return 1", "return 3")
    starts, _ = starts_of_a_run(checkout)
    numbers = drawn.read_text().split()
    assert (starts, len(numbers), len(set(numbers))) == (1, 2, kinds)


def test_many_failures_of_one_cause_each_keep_their_line_and_message(checkout):
    tests = """\
        import pytest
        from lib import one
        @pytest.mark.parametrize("number", range(6))
        def test_it(number): one()
        """
    record(checkout, tests)
    checkout.edit("lib.py", "return 1", "raise KeyError('gone')")
    tests = checkout.run("--no-prune").tests.values()
    assert {(each["location"], each["message"]) for each in tests} == {
        ("lib.py:2", "KeyError: 'gone'")
    }
    assert sum("Traceback (most recent call last)" in each["output"] for each in tests) == 3


def test_threads_that_torch_started_in_collection_cost_no_second_start(checkout, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    conftest = "import torch\nLARGE = torch.ones(1 << 20).exp()"
    test = "from conftest import LARGE\ndef test_one(): assert LARGE.exp().sum() < 0"
    checkout.commit({"conftest.py": COUNTING + conftest, "test_m.py": test})
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.tests["test_one"]["blame"]) == (1, "change")


def test_calibration_starts_nothing_for_tests_that_are_quicker_than_the_start(checkout):
    test = "import time\ndef test_it(num_steps=60): time.sleep(num_steps / 100)"
    files = {"conftest.py": "import time\ntime.sleep(3)", "test_m.py": test}
    assert "at a reduced size" not in checkout.record(files).output
    checkout.write({"conftest.py": ""})
    assert "at a reduced size" in checkout.fastci("record").output


def test_a_pytest_that_was_started_in_vain_imports_no_conftest_and_is_ended(checkout):
    record(checkout, "from lib import one\ndef test_one(): assert one() == 1")
    checkout.write({"lib.py": (checkout.root / "lib.py").read_text() + "\n# A comment.\n"})
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.status) == (0, 0)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_there = (process / "cwd").samefile(checkout.root)
            assert not is_there or process.name == str(os.getpid())


def test_a_conftest_that_no_longer_imports_takes_one_start(checkout):
    record(checkout, "def test_one(): pass", "from lib import two")
    checkout.edit("lib.py", "def two", "def three")
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.status) == (1, 1)
