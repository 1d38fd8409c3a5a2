"""Where watching shared state would cost more than the tests left out, the whole suite runs."""

import math

import pytest

from fastci_action.plan import whole

LIB = "FLAGS = []\ndef get(): return list(FLAGS)\n"
WRITER = """\
    import os, lib
    def test_changes_a_copy():
        open("../order", "a").write("w")
        lib.get().append(1)
    """
READER = """\
    import lib
    def test_reads():
        open("../order", "a").write("r")
        assert not vars(lib)["FLA" + "GS"]
    """
CRASHER = """\
    import os
    def test_crashes_once():
        if os.path.exists("../flaky"):
            os.remove("../flaky")
            os._exit(1)
    """


@pytest.fixture
def run(checkout, monkeypatch):
    monkeypatch.setattr(whole, "_LEAST_SECONDS", -math.inf)
    settings = '[tool.fastci]\nallow-failures = ["flaky"]\n'
    files = {"test_a.py": WRITER, "test_b.py": CRASHER, "test_c.py": READER}
    checkout.record({"lib.py": LIB, "pyproject.toml": settings, **files}, "--no-reduce")

    def run(new, *options):
        checkout.write({"../order": "", "lib.py": LIB.replace("list(FLAGS)", new)})
        return checkout.run(*options), (checkout.root.parent / "order").read_text()

    return run


def test_each_test_runs_once_in_order_and_meets_what_the_others_left(run):
    ended, order = run("[*FLAGS]")
    assert (ended.status, order) == (0, "wr")
    assert "quicker" in ended.tests["test_reads"]["reason"]
    ended, _ = run("FLAGS")
    assert (ended.status, ended.tests["test_reads"]["blame"]) == (1, "change")


def test_state_that_a_flaky_crash_took_along_is_still_met(checkout, run):
    checkout.write({"../flaky": ""})
    ended, _ = run("FLAGS")
    assert (ended.status, ended.tests["test_reads"]["outcome"]) == (1, "failed")


@pytest.mark.parametrize("option", ["--fail-fast", "--budget=99"])
def test_a_run_that_may_stop_early_keeps_to_its_plan(run, option):
    assert run("[*FLAGS]", option)[1] == "w"


def test_a_slow_test_is_worth_leaving_out(checkout):
    slow = "import time\ndef test_slow(): time.sleep(1)"
    checkout.record({"lib.py": LIB, "test_a.py": WRITER, "test_b.py": slow}, "--no-reduce")
    checkout.edit("lib.py", "list(FLAGS)", "[*FLAGS]")
    assert checkout.run().decided("unaffected") == {"test_slow"}


def test_the_whole_suite_runs_in_place_of_many_followers(checkout, monkeypatch):
    # As if the plan's one test were quick to watch, and those that follow it slow.
    monkeypatch.setattr(whole, "_seconds_saved", lambda _, planned, *__: 9 - 6 * len(planned))
    files = {"test_a.py": WRITER, "test_b.py": "def test_apart(): pass"}
    reader = "import lib\ndef test_reads(): assert len(lib.FLAGS) < 2"
    checkout.record({"lib.py": LIB, **files, "test_c.py": reader}, "--no-reduce")
    checkout.edit("lib.py", "list(FLAGS)", "[FLAGS][0]")
    ended = checkout.run()
    assert ended.status == 0
    assert "quicker" in ended.tests["test_apart"]["reason"]
    checkout.edit("lib.py", "[FLAGS][0]", "FLAGS.append(0) or FLAGS")
    ended = checkout.run()
    assert (ended.status, ended.tests["test_reads"]["blame"]) == (1, "change")
