"""The project's floor on coverage, with pytest-cov on the whole suite as the judge."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("quick_pytest")
WITH_COV = "[pytest]\naddopts = -p pytest_cov.plugin --cov=lib {}\n"
# Most have a branch that is not taken, though the lines at both its ends run.
BRANCHES = """\
    import asyncio, contextlib, functools, sys
    if sys.platform:
        KIND = 1
    SIZE = 2
    FAST = True
    if FAST:
        STEP = 8
    def clamp(x):
        if x < 0:
            x = 0
        return x
    def last(x):
        if any(each for each in x):
            x.clear()
    @functools.cache
    def decorated(x):
        if (x and
                x > 1):
            print(x)
    def search(items):
        for each in items:
            if each:
                break
        while items:
            items.pop()
        return items
    def guarded(x):
        with contextlib.suppress(KeyError):
            if x:
                x = 0
        return x
    def raising(x):
        if 1 / x:
            print(x)
    def produce(items):
        for each in items:
            yield each
    def receive():
        if (yield):
            print()
    async def wait(x):
        if await asyncio.sleep(0, x):
            x = 0
        return x
    def matching(x):
        match x:
            case 1:
                x = 2
            case 2:  # pragma: no branch
                x = 3
        return x
    def threaded(x):
        if x:
            x = 0
        return x
    def in_child(x):
        if x:
            x = 0
        return x
    def changed(x):
        if x:
            x = 10
        return x
    def never(): return 1
    """
TESTS = """\
    import os, subprocess, threading, pytest
    from lib.m import *
    def test_clamp(): clamp(-1)
    def test_last(): last([1])
    def test_decorated(): decorated(1), decorated(2)
    def test_search(): search([0, 1])
    def test_guarded(): guarded(1), guarded(0)
    def test_raising(): pytest.raises(ZeroDivisionError, raising, 0)
    def test_produce(): next(produce([1, 2])), next(receive())
    def test_wait(): asyncio.run(wait(1)), asyncio.run(wait(0))
    def test_matching(): matching(1)
    def test_threaded():
        thread = threading.Thread(target=threaded, args=[1])
        thread.start(), thread.join()
    def test_children():
        in_child(1)
        subprocess.check_call([sys.executable, "-c", "import lib.m; lib.m.in_child(0)"])
        if not os.fork():
            os._exit(in_child(0))
        os.wait()
    def test_changed(): changed(1), changed(0)
    """


def by_pytest_cov(checkout):
    """The total, and the statements and branches of lib/m.py that it misses."""
    command = ["python", "-m", "pytest", "--cov-report=json:../measured.json"]
    subprocess.run(command, capture_output=True)
    measured = json.loads((checkout.root.parent / "measured.json").read_text())
    file = measured["files"]["lib/m.py"]
    missed = {*map(str, file["missing_lines"]), *(f"{a}>{b}" for a, b in file["missing_branches"])}
    return f"Coverage is {measured['totals']['percent_covered']:.2f}%, below", missed


@pytest.mark.parametrize("children", ["", "patch = subprocess"])
def test_branches_count_as_they_do_for_pytest_cov(checkout, children):
    files = {
        ".gitignore": ".coverage\n.coverage.*\n",
        ".coveragerc": f"[run]\nbranch = true\n{children}\n[report]\nfail_under = 100\n",
        "pytest.ini": WITH_COV.format(""),
        "lib/__init__.py": "",
        "lib/m.py": BRANCHES,
        "test_m.py": TESTS,
    }
    recorded = checkout.record(files, status=1)
    assert by_pytest_cov(checkout)[0] in recorded.output

    # Every line moves, a statement follows a branch, and the import and a test take other ones.
    checkout.edit("lib/m.py", "import asyncio,", "# A comment\n\nimport asyncio,")
    if not children:  # or the recording keeps the line, which a child may still run
        checkout.edit("lib/m.py", "FAST = True", "FAST = False")
    checkout.edit("lib/m.py", "SIZE = 2", "def new():\n    return 1\nSIZE = 2")
    checkout.edit("lib/m.py", "def changed(x):\n    if x:", "def changed(x):\n    if x >= 0:")
    total, missed = by_pytest_cov(checkout)
    ended = checkout.run("--shard", "1/1")
    assert ended.decided("run") == {"test_changed", "test_children"}
    assert set(ended.report["coverage"]["floor"]["files"]["lib/m.py"][1]) == missed
    assert total in checkout.fastci("merge", "../report.json").output
    assert total in checkout.fastci("record").output


def test_a_floor_that_a_plugin_sets_holds_from_the_change_that_adds_it(checkout):
    files = {
        "pytest.ini": WITH_COV.format(""),
        "lib/m.py": "def clamp(x):\n    if x < 0:\n        x = 0\n    return x\ndef never():\n    pass\n",
        "test_m.py": "from lib.m import *\ndef test_clamp(): clamp(-1)\n",
        ".gitignore": ".coverage\n",
    }
    checkout.record(files)
    plugin = """\
        import coverage
        class Defaults(coverage.CoveragePlugin):
            def configure(self, config):
                config.set_option("run:branch", True)
                config.set_option("report:fail_under", 90)
                config.set_option("report:exclude_lines", ["def never"])
        def coverage_init(registry, options): registry.add_configurer(Defaults())
        """
    checkout.write({".coveragerc": "[run]\nplugins = defaults\n", "defaults.py": plugin})
    total = by_pytest_cov(checkout)[0]
    ended = checkout.run()
    assert (ended.status, ended.report["errors"]) == (
        1,
        [f"{total} the project's floor of 90% (fail_under)."],
    )


def test_the_parts_of_a_recording_are_held_to_the_floor_together(checkout):
    files = {
        "pytest.ini": WITH_COV.format("--cov-branch --cov-fail-under=100"),
        "lib/m.py": "def clamp(x):\n    if x < 0:\n        x = 0\n    return x\n",
        "test_a.py": "from lib.m import *\ndef test_it(): clamp(-1)\n",
        "test_b.py": "from lib.m import *\ndef test_it(): clamp(1)\n",
        ".gitignore": ".coverage\n",
    }

    def merged(name):
        for number in (1, 2):
            part = "--shard", f"{number}/2", "--part", f"../{name}{number}"
            assert checkout.fastci("record", "--no-reduce", *part).status == 0
        return checkout.fastci("merge", f"../{name}1", f"../{name}2")

    checkout.commit(files)
    assert merged("first").status == 0
    checkout.edit("test_b.py", "clamp(1)", "clamp(-2)")
    ended = merged("second")
    assert (ended.status, "Coverage is 83.33%, below" in ended.output) == (1, True)
