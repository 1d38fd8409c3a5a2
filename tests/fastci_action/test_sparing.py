"""A long or red run traces and watches less, and still reports what a traced one would."""

import sys

import pytest

from fastci_action.confirm import retry

LIB = """\
    def scale(number):
        return number * 1
    def unrelated():
        return 1
    """
TESTS = """\
    import os, sys, pytest, lib
    @pytest.mark.parametrize("number", range(4))
    def test_it(number):
        open("../traced", "a").write("+" if sys._getframe().f_trace else "-")
        for _ in range({calls} * (len(open("../traced").read()) == 1)):
            os.path.isabs("")
        assert lib.scale(number) == number
        if number == 3:
            import late
            assert lib.unrelated()
    """
before_monitoring = pytest.mark.skipif(sys.version_info >= (3, 12), reason="tracing is cheap")


def run(checkout, new, calls):
    files = {"lib.py": LIB, "late.py": "X = 1\n", "test_m.py": TESTS.format(calls=calls)}
    checkout.write({"../traced": "already"})
    checkout.record(files, "--no-reduce")
    checkout.write({"../traced": ""})
    checkout.edit("lib.py", "return number * 1", new)
    ended = checkout.run("--no-prune", "--jobs=1")
    return ended, (checkout.root.parent / "traced").read_text()[:4]


@before_monitoring
def test_a_long_run_finds_each_changed_line_and_keeps_the_others(checkout):
    new = "if number == 2:\n        return 2\n    if number == 9:\n        return 9\n    return number"
    ended, traced = run(checkout, new, calls=1_100_000)
    assert (ended.status, traced) == (0, "+---")
    assert ended.report["coverage"]["uncovered"] == {"lib.py": [5]}
    assert ended.report["coverage"]["head_percent"] == 88.88


@before_monitoring
def test_tracing_ends_sooner_after_a_failure(checkout):
    ended, traced = run(checkout, "return number + 1", calls=110_000)
    assert (ended.status, traced) == (1, "+---")
    assert ended.report["coverage"]["patch_percent"] == 100


DISPATCH = """\
    def mode():
        return "old"
    def work(way):
        return fast() if way == "new" else 1
    def fast():
        for _ in range(20):
            pass
        return 1
    """
DISPATCH_TESTS = """\
    import os, sys, threading, pytest, lib
    def note():
        open("../traced", "a").write("+" if sys.gettrace() else "-")
    def test_a():
        for _ in range(1_100_000 * (os.path.getsize("../traced") == 0)):
            os.path.isabs("")
        assert lib.mode() and {first}
    @pytest.mark.parametrize("number", range(3))
    def test_b(number):
        note()
        way = lib.mode()
        if number == 1:
            {second}
    """
IN_A_THREAD = "(t := threading.Thread(target=lib.work, args=[way])).start(); t.join()"
IN_A_FORK = "os.wait() if os.fork() else os._exit(lib.work(way))"


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only it counts a function's calls")
@pytest.mark.parametrize(
    ("first", "second", "traced", "uncovered"),
    [
        ("1", "pass", "---", [8, 9]),
        ("1", "lib.work('new')", "-+-", [9]),
        ("1", "lib.work(way)", "--++", [9]),
        ("lib.fast()", "lib.work(way)", "--++", [9]),
        ("1", IN_A_THREAD, "--++", [9]),
        ("1", IN_A_FORK, "---", [9]),
    ],
    ids=["never", "as on the base", "unforeseen", "after a loop", "thread", "fork"],
)
def test_only_the_tests_that_enter_a_function_are_traced_for_its_unrun_statement(
    checkout, first, second, traced, uncovered
):
    tests = DISPATCH_TESTS.format(first=first, second=second)
    checkout.write({"../traced": "already"})
    checkout.record({"lib.py": DISPATCH, "test_m.py": tests}, "--no-reduce")
    checkout.write({"../traced": ""})
    checkout.edit("lib.py", '"old"', '"new"')
    checkout.edit("lib.py", "pass\n", "pass\n    if not mode():\n        return 0\n")
    ended = checkout.run("--no-prune", "--jobs=1")
    assert (ended.status, (checkout.root.parent / "traced").read_text()) == (0, traced)
    assert ended.report["coverage"]["uncovered"] == {"lib.py": uncovered}


def test_state_is_watched_after_all_if_the_failure_before_it_does_not_stand(checkout):
    lib = "FLAGS = []\ndef get(): return list(FLAGS)\n"
    tests = """\
        import os, pytest, lib
        @pytest.mark.parametrize("number", range(2))
        def test_changes_a_copy(number):
            if os.path.exists("../flaky"):
                os.remove("../flaky")
                pytest.fail("once")
            lib.get().append(number)
        """
    reader = "import lib\ndef test_reads(): assert not vars(lib)['FLA' + 'GS']"
    settings = '[tool.fastci]\nallow-failures = ["flaky"]\n'
    files = {"lib.py": lib, "test_a.py": tests, "test_b.py": reader, "pyproject.toml": settings}
    checkout.record(files, "--no-reduce")
    checkout.write({"../flaky": ""})
    checkout.edit("lib.py", "list(FLAGS)", "FLAGS")
    ended = checkout.run("--no-prune", "--jobs=1")
    assert (ended.status, ended.tests["test_reads"]["outcome"]) == (1, "failed")


def test_they_then_find_what_the_tests_before_that_failure_left(checkout):
    tests = """\
        import os, lib
        SEEN = set()
        def test_adds():
            SEEN.add(1)
            assert not os.path.exists("../flaky") or os.remove("../flaky")
        def test_removes(): SEEN.discard(lib.one())
        def test_reads(): assert not SEEN
        """
    settings = '[tool.fastci]\nallow-failures = ["flaky"]\n'
    checkout.record(
        {"lib.py": "def one(): return 1", "test_m.py": tests, "pyproject.toml": settings}
    )
    checkout.write({"../flaky": "", "lib.py": "def one(): return 2"})
    ended = checkout.run()
    assert (ended.status, ended.tests["test_reads"]["outcome"]) == (1, "failed")


def test_many_files_that_do_not_import_each_keep_the_line_and_the_message(checkout):
    files = {f"test_{number}.py": "import lib\ndef test_it(): pass" for number in range(5)}
    checkout.record({"lib.py": "X = 1\n", **files}, "--no-reduce")
    checkout.edit("lib.py", "X = 1", "import absent")
    errors = checkout.run().report["errors"]
    assert [("No module named 'absent'" in each, "lib.py" in each) for each in errors] == [
        (1, 1)
    ] * 5
    assert ["most recent call last" in each for each in errors] == [False] * 3 + [True] * 2


def test_a_failure_is_confirmed_untraced_after_the_first_and_last_of_earlier_cases(
    checkout, monkeypatch
):
    tests = """\
        import sys, pytest, lib
        @pytest.mark.parametrize("number", range(4))
        def test_earlier(number):
            open("../order", "a").write(str(number))
        def test_it():
            open("../order", "a").write("+" if sys.gettrace() else "-")
            assert lib.scale(1) == 1
        """
    checkout.record({"lib.py": LIB, "test_m.py": tests}, "--no-reduce")
    checkout.edit("lib.py", "* 1", "* 2")
    checkout.write({"../order": ""})
    monkeypatch.setattr(retry, "_MOST_SECONDS", 0)
    assert checkout.run().tests["test_it"]["blame"] == "change"
    assert (checkout.root.parent / "order").read_text()[1:] == "03-"


@before_monitoring
def test_a_cache_is_not_taken_for_a_caller_of_a_busy_operator(checkout):
    library = """\
        import functools
        class Size:
            def __len__(self): return 1
        @functools.cache
        def width(): return 8
        """
    tests = """\
        from lib import Size, width
        def test_busy(): assert all(len(Size()) for _ in range(5000)) and width()
        def test_apart(): assert width() == 8
        """
    checkout.record({"lib.py": library, "test_m.py": tests}, "--no-reduce")
    checkout.edit("lib.py", "return 1", "return 2")
    assert checkout.run().decided("run") == {"test_busy"}
