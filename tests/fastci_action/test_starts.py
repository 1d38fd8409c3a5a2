"""How often pytest starts, and that a fork of it decides as a new one would."""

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
    earlier = "open('../imported', 'w').close()\ndef test_earlier(): pass"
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
    ],
    ids=["a thread", "a child"],
)
def test_what_a_fork_would_lose_takes_a_new_start(checkout, conftest):
    record(checkout, "from lib import one\ndef test_one(): assert one() == 1", conftest)
    checkout.edit("lib.py", "return 1", "return 3")
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.tests["test_one"]["blame"]) == (2, "change")


def test_a_test_is_not_failed_for_what_an_earlier_batch_cleaned_up(checkout):
    conftest = """\
        import os
        def pytest_configure(): os.makedirs("../scratch", exist_ok=True)
        def pytest_unconfigure(): os.rmdir("../scratch")
        """
    tests = """\
        import os
        from lib import one
        def test_writes(): os.environ["MODE"] = "a" * (one() - 1)
        def test_follows(): assert os.path.isdir("../scratch")
        """
    record(checkout, tests, conftest)
    checkout.edit("lib.py", "return 1", "return 2")
    starts, ended = starts_of_a_run(checkout)
    assert (starts, ended.status, ended.tests["test_follows"]["outcome"]) == (2, 0, "passed")


@pytest.mark.parametrize(("seeding", "kinds"), [("random.seed(1)", 1), ("", 2)])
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
