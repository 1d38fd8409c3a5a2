"""Recordings that build on earlier ones, and what evidence depends on outside the repository."""

import re
import subprocess
import sys
import time
from importlib.metadata import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

pytestmark = pytest.mark.usefixtures("quick_pytest")
CACHED = {
    "lib/m.py": """\
        import functools
        def base():
            return 10
        @functools.cache
        def table():
            return base()
        """,
    "test_m.py": """\
        from lib.m import table
        def test_fills():
            assert table()
        def test_uses():
            assert table() == 10
        """,
}


def recorded(checkout, *options):
    checkout.commit()
    checkout.git("branch", "--force", "main")
    ended = checkout.fastci("record", "--no-reduce", *options)
    assert ended.status == 0, ended.output
    return re.search("FastCI recorded .*: (.*)", ended.output)[1]


def test_only_affected_tests_run_and_moved_evidence_still_selects(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit(
        "lib/ops.py", "def double(x):\n", "# Moves all below.\n\ndef double(x):\n    x = +x\n"
    )
    assert recorded(checkout) == "1 passed, 1 unaffected"
    assert recorded(checkout) == "2 unaffected"
    checkout.edit("lib/ops.py", "-x", "0 - x")
    ended = checkout.run()
    assert ended.decided("run") == {"test_negate"}
    assert (
        ended.report["coverage"]["base_percent"] == ended.report["coverage"]["head_percent"] == 100
    )
    assert recorded(checkout, "--full") == "2 passed"


def test_a_deleted_test_takes_its_coverage_with_it(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit("tests/test_ops.py", "def test_negate(): assert negate(2) == -2\n", "")
    assert checkout.run().report["coverage"]["head_percent"] == 75
    assert recorded(checkout) == "1 unaffected"
    assert checkout.plan().report["coverage"]["base_percent"] == 75


def test_shared_work_is_kept_when_the_test_that_did_it_stops(checkout):
    checkout.record(CACHED)
    checkout.edit("test_m.py", "assert table()\n", "assert True\n")
    assert recorded(checkout) == "1 passed, 1 unaffected"
    checkout.edit("lib/m.py", "10", "11")
    assert checkout.plan().decided("run") == {"test_uses"}


def test_a_wide_fixture_keeps_the_parameters_that_did_not_run_again(checkout):
    checkout.record(
        {
            "lib/m.py": """\
                def build(kind):
                    if kind == "a":
                        return 1
                    return 2
                def check(value):
                    if value == 1:
                        return True
                    return value == 2
                """,
            "test_m.py": """\
                import pytest
                from lib.m import build, check
                @pytest.fixture(scope="session", params="ab")
                def model(request): return build(request.param)
                def test_model(model): assert check(model)
                """,
        }
    )
    checkout.edit("lib/m.py", "True", "1")
    assert checkout.run().report["coverage"]["head_percent"] == 100
    assert recorded(checkout) == "1 passed, 1 unaffected"
    checkout.edit("lib/m.py", "return 2", "return 3")
    assert "test_model[b]" in checkout.plan().decided("run")


def test_a_budget_leaves_tests_to_run_and_to_be_recorded_next(checkout, arithmetic):
    ended = checkout.record(arithmetic, "--budget", "0s")
    assert "1 passed, 1 left for the next recording" in ended.output
    assert checkout.plan().decided("run") == {"test_negate"}
    assert recorded(checkout, "--budget", "0") == "1 passed, 1 unaffected"
    assert not checkout.plan().decided("run")


def test_a_cancelled_recording_keeps_what_it_finished(checkout, arithmetic):
    waits = "import os, time\ndef test_z():\n    if not os.path.exists('../began'):\n        open('../began', 'w').close()\n        time.sleep(600)\n"
    checkout.commit({**arithmetic, "tests/test_z.py": waits})
    with subprocess.Popen(["fastci", "record"]) as recording:
        while not Path("../began").exists() and recording.poll() is None:
            time.sleep(0.1)
        recording.terminate()
    assert recording.returncode == 130
    checkout.git("switch", "--create", "topic")
    assert recorded(checkout) == "1 passed, 2 unaffected"


def test_recording_changes_no_outcome(checkout):
    library = """\
        import json, weakref
        class Model: pass
        def release(models):
            reference = weakref.ref(models[0])
            models = None
            return reference() is None
        def save():
            import lib.lazy
            return json.dumps(1)
        def deeper(): return deeper()
        """
    tests = """\
        import os, pickle, subprocess, sys, pytest
        from unittest import mock
        from lib.m import *
        @pytest.mark.skipif(sys.version_info < (3, 11), reason="the caller keeps the argument")
        def test_arguments_are_not_kept():
            released = release([Model()])
            assert released
        def test_mocks_get_no_calls_of_ours():
            names = ["json.dumps", "os.getcwd", "os.path.isfile", "os.path.exists", "os.write", "builtins.open"]
            patches = [mock.patch(name) for name in names]
            mocks = [each.start() for each in patches]
            save(), os.listdir("lib"), os.system("true")
            mock.patch.stopall()
            assert [each.call_count for each in mocks] == [1, 0, 0, 0, 0, 0]
        def test_a_child_closes_its_descriptors():
            code = "import lib.m, os; os.closerange(3, 1024); lib.m.save()"
            subprocess.check_call([sys.executable, "-c", code])
        def test_wrappers_pickle(): assert pickle.loads(pickle.dumps(os.stat)) is os.stat
        def test_recursion():
            with pytest.raises(RecursionError): deeper()
        """
    checkout.write({"lib/m.py": library, "lib/lazy.py": "", "test_m.py": tests})
    subprocess.run([sys.executable, "-m", "pytest"], check=True)
    assert checkout.fastci("record").status == 0


@pytest.mark.parametrize("package", ["coverage", "tomli"])
def test_what_is_lent_to_the_project_runs_on_the_oldest_python(package):
    assert "3.10" in SpecifierSet(metadata(package)["Requires-Python"])


def install(checkout, name, version):
    site = checkout.root.parent / "site"
    for old in site.glob(f"{name}-*"):
        old.rename(old.with_name(f"gone-{name}"))
    record = {
        f"../site/{name}-{version}.dist-info/RECORD": f"{name}.py,,\n",
        f"../site/{name}.py": "",
    }
    checkout.write(record)


def test_a_package_selects_the_tests_whose_processes_look_for_it(checkout, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(checkout.root.parent / "site"))
    for name in ("unused", "in_child", "nightly_build"):
        install(checkout, name, "1")
    checkout.record(
        {
            "pyproject.toml": "[tool.fastci]\ndrift = ['nightly-*']\n",
            "test_m.py": """\
                import importlib.util, subprocess, sys
                import nightly_build
                importlib.util.find_spec("optional")
                def test_child(): subprocess.check_call([sys.executable, "-c", "import in_child"])
                def test_other(): pass
                """,
        }
    )
    for name, selected in [("unused", 0), ("nightly_build", 0), ("in_child", 1), ("optional", 2)]:
        install(checkout, name, "2")
        ended = checkout.plan()
        assert len(ended.decided("run")) == selected, name
    assert "nightly_build-2" in ended.report["notes"][0]
    assert "optional-2" in ended.report["notes"][1]
    checkout.edit("pyproject.toml", "[tool", "project.dependencies = ['nightly-build==2']\n[tool")
    assert "pyproject.toml can affect any test" in checkout.plan().report["notes"][1]


def test_a_package_from_a_repository_is_told_by_its_commit(checkout, monkeypatch):
    def install_at(commit):
        origin = f'{{"url": "https://example.invalid", "vcs_info": {{"commit_id": "{commit}"}}}}'
        checkout.write({"../site/kernels-1.dist-info/direct_url.json": origin})

    monkeypatch.setenv("PYTHONPATH", str(checkout.root.parent / "site"))
    install(checkout, "kernels", "1")
    install_at("aaaa")
    checkout.record({"test_m.py": "import kernels\ndef test_it(): pass"})
    assert not checkout.plan().decided("run")
    install_at("bbbb")
    assert checkout.plan().decided("run") == {"test_it"}


def test_a_new_version_selects_the_tests_that_ask_for_it(checkout, monkeypatch):
    site = checkout.root.parent / "site"
    monkeypatch.setenv("PYTHONPATH", str(site))
    install(checkout, "own", "1")
    checkout.record(
        {
            "../site/own-1.dist-info/METADATA": "Name: own\nVersion: 1\n",
            "../site/own-1.dist-info/direct_url.json": f'{{"url": "{checkout.root.as_uri()}"}}',
            "pyproject.toml": "[project]\nname = 'own'\nversion = '1'",
            "test_m.py": """\
                from importlib.metadata import version
                def test_own(): assert version("own") == "1"
                def test_other(): assert version("pytest")
                """,
        }
    )
    checkout.edit("pyproject.toml", "'1'", "'2'")
    (site / "own-1.dist-info").rename(site / "own-2.dist-info")
    assert checkout.plan().decided("run") == {"test_own"}


def test_a_package_of_the_repository_is_no_longer_installed(checkout, monkeypatch):
    site = checkout.root.parent / "site"
    monkeypatch.setenv("PYTHONPATH", str(site))
    install(checkout, "part", "1")
    checkout.record(
        {
            "../site/part-1.dist-info/direct_url.json": f'{{"url": "{checkout.root.as_uri()}/a"}}',
            "test_m.py": "def test_it(): import part",
        }
    )
    (site / "part-1.dist-info").rename(site / "gone")
    assert checkout.plan().decided("run") == {"test_it"}


def test_a_variable_selects_the_tests_that_name_it(checkout, monkeypatch):
    checkout.record(
        {
            "lib/m.py": "import os\ndef flag(name): return os.getenv(name)\nSLOW = flag('RUN_SLOW')\n",
            "test_m.py": "from lib import m\ndef test_slow(): assert not m.SLOW\ndef test_other(): pass\n",
        }
    )
    monkeypatch.setenv("UNNAMED", "1")
    assert not checkout.plan().decided("run")
    monkeypatch.setenv("RUN_SLOW", "hunter2")
    assert checkout.plan().decided("run") == {"test_slow"}
    checkout.fastci("record")
    assert b"hunter2" not in (checkout.root / ".fastci/evidence.sqlite").read_bytes()


def test_commands_are_tests(checkout, arithmetic):
    settings = """\
        [tool.fastci.commands]
        double = "python -c 'from lib.ops import double; assert double(2) == 4'"
        negate = "STEPS=2 python negate.py --config=negate.cfg"
        """
    script = "from lib.ops import negate\nassert negate(1) < 0\n"
    library = {name: text for name, text in arithmetic.items() if name.startswith("lib")}
    checkout.record({**library, "pyproject.toml": settings, "negate.py": script, "negate.cfg": ""})
    checkout.edit("lib/ops.py", "-x", "x")
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (1, {"negate"})
    assert "AssertionError" in ended.tests["negate"]["output"]
    checkout.git("checkout", ".")
    checkout.write({"negate.cfg": "changed"})
    assert "negate" in checkout.plan().decided("run")


def test_explain_gives_the_path_or_says_why_there_is_none(checkout):
    checkout.record({**CACHED, "test_other.py": "def test_other(): pass\n"})
    supposed = checkout.fastci("explain", "lib/m.py:3").output
    assert "selects 2 tests" in supposed
    assert re.search(
        r"base \(lib/m.py:3\).*table in lib/m.py.*test_m.py:5 reads it", supposed, re.DOTALL
    )

    checkout.edit("lib/m.py", "def base():\n    return 10", "\n\ndef base():\n    return 11")
    assert "table in lib/m.py" in checkout.fastci("explain", "test_uses").output
    assert "does not use this file" in checkout.fastci("explain", "test_other").output
    assert "selects 2 tests" in checkout.fastci("explain", "lib/m.py:8").output
    for subject in ("lib/m.py:1000", "lib/none.py:1", "test_none"):
        assert checkout.fastci("explain", subject).status == 2


@pytest.mark.parametrize(
    ("plugin", "options"),
    [
        ("pytest_randomly", "--randomly-seed=1"),
        ("pytest_timeout", "--timeout=60"),
        ("pytest_rerunfailures", "--reruns=1"),
        ("pytest_cov.plugin", "--cov=lib --cov-fail-under=100"),
    ],
)
def test_beside_other_plugins_and_a_check_for_leaks(checkout, arithmetic, plugin, options):
    leaks = """\
        import os, threading, pytest
        def state():
            variables = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
            return variables, threading.enumerate(), set(os.listdir("tests"))
        @pytest.fixture(autouse=True)
        def no_leaks():
            before = state()
            yield
            assert state() == before
        """
    ini = f"[pytest]\naddopts = -p {plugin} {options}\n"
    checkout.record(
        {**arithmetic, "conftest.py": leaks, "pytest.ini": ini, ".gitignore": ".coverage"}
    )
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, {"test_double"}), ended.output
    checkout.edit("lib/ops.py", "x + x", "x")
    assert checkout.run().tests["test_double"]["outcome"] == "failed"


def test_the_workspace_of_a_container_job_is_trusted(checkout, arithmetic, monkeypatch):
    checkout.commit(arithmetic)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert checkout.fastci("record").status == 2
    monkeypatch.setenv("GITHUB_WORKSPACE", str(checkout.root))
    assert checkout.fastci("record").status == 0


def test_threads_that_start_at_once_all_run(checkout):
    test = """\
        import sys, threading, time
        def test_threads():
            sys.addaudithook(lambda event, _: event == "sys.settrace" and time.sleep(0.01))
            ran = []
            threads = [threading.Thread(target=ran.append, args=[n]) for n in range(8)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            assert len(ran) == 8
        """
    checkout.record({"test_m.py": test})
